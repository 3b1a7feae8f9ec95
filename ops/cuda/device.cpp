#include <nvtx3/nvToolsExt.h>

#include "ops/cuda/blas.h"
#include "ops/deadline.h"
#include "ops/error.h"
#include "ops/gpu.h"
#include "ops/lowering.h"
#include "ops/text.h"
#include "ops/watchdog.h"

namespace lockstep::ops::cuda {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  fail("{} failed: {} ({}).", call, cudaGetErrorString(status), cudaGetErrorName(status));
}

namespace {

constexpr Index kLoweringBytes = Index{128} << 20;

bool is_done(cudaError_t status) {
  if (status != cudaErrorNotReady) check(status, "work on the GPU");
  return status == cudaSuccess;
}

// CUDA's own waits never return if a collective has failed, so all waits poll.
struct Waiter {
  template <class Done>
  void until(const Done& done) const {
    for (Watchdog watchdog(patience); !done();) {
      if (check) check();
      watchdog.idle([] { return "the GPU"; });
    }
  }

  Patience patience;
  std::function<void()> check;
  mutable Deadline deadline{patience.seconds};  // For calls that cannot be polled.
};

class CudaEvent : public Event {
 public:
  CudaEvent(const Waiter& waiter, unsigned flags) : waiter_(waiter) {
    check(cudaEventCreateWithFlags(&event_, flags), "cudaEventCreateWithFlags");
  }
  ~CudaEvent() override { cudaEventDestroy(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  static cudaEvent_t of(Event& event) { return static_cast<CudaEvent&>(event).event_; }
  bool reached() override { return is_done(cudaEventQuery(event_)); }
  void synchronize() override {
    waiter_.until([this] { return reached(); });
  }

  double seconds_since(Event& earlier) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, of(earlier), event_), "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

 private:
  const Waiter& waiter_;
  cudaEvent_t event_ = nullptr;
};

class CudaStream : public Stream {
 public:
  CudaStream(Device& device, const Waiter& waiter, Urgency urgency)
      : device_(device), waiter_(waiter), partials_(device, kPartialBytes) {
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
    check(cudaStreamCreateWithPriority(&queue_.stream, cudaStreamNonBlocking,
                                       urgency == Urgency::kHigh ? greatest : least),
          "cudaStreamCreateWithPriority");
    queue_.partials = partials_.span().data();
    trace = device.trace;
  }
  ~CudaStream() override {
    waiter_.deadline.guard("cublasDestroy", [this] { blas_.reset(); });
    cudaStreamDestroy(queue_.stream);
  }
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  cudaStream_t handle() const { return queue_.stream; }

  void run(const Op& op) override {
    // A launch blocks if the queue is full, or if its kernel must be loaded while others run.
    waiter_.deadline.guard("a launch on the GPU", [&] { enqueue_any_(op); });
  }
  void record(Event& event) override {
    check(cudaEventRecord(CudaEvent::of(event), handle()), "cudaEventRecord");
  }
  void wait(Event& event) override {
    check(cudaStreamWaitEvent(handle(), CudaEvent::of(event), 0), "cudaStreamWaitEvent");
  }
  void synchronize() override {
    waiter_.until([this] { return is_done(cudaStreamQuery(handle())); });
  }

 private:
  template <class Chosen>
  void enqueue(const Chosen& op) {
    cuda::run(queue_, op);
  }

  void enqueue(const Zero& op) {
    if (op.bytes.empty()) return;
    check(cudaMemsetAsync(op.bytes.data(), 0, op.bytes.size(), handle()), "cudaMemsetAsync");
  }

  void enqueue(const Copy& op) {
    if (op.from.empty()) return;
    // A copy from or to pageable memory may wait for the stream, where nothing could interrupt it.
    if (is_pageable(op.from.data()) || is_pageable(op.to.data())) synchronize();
    check(
        cudaMemcpyAsync(op.to.data(), op.from.data(), op.from.size(), cudaMemcpyDefault, handle()),
        "cudaMemcpyAsync");
  }

  void enqueue(const Matmul& op) {
    if (!blas_) blas_ = std::make_unique<Blas>(device_, queue_);
    blas_->multiply(op);
    if (!op.epilogue.empty()) enqueue(Pointwise{op.out, op.out, op.epilogue});
  }

  void enqueue(const Convolve& op) {
    const Index patch = op.window.patch() * element_bytes(DType::kFp32);
    const Index all = op.samples() * op.window.pixels_out() * patch;
    lower(op, workspace(std::max(patch, std::min(all, kLoweringBytes))), enqueue_any_);
  }

  // Each product serves one head of as many samples as fit.
  void enqueue(const Attention& op) {
    AttentionTiling tiling{.queries = 256};
    tiling.samples =
        std::clamp<Index>(kLoweringBytes / workspace_bytes(op, tiling), 1, op.samples());
    const Bytes room = workspace(workspace_bytes(op, tiling));
    for (Index first = 0; first < op.samples(); first += tiling.samples) {
      const Range samples{first, std::min(first + tiling.samples, op.samples())};
      for (Index head = 0; head < op.kv_heads; ++head)
        lower(op, samples, head, tiling, room, enqueue_any_);
    }
  }

  Bytes workspace(Index bytes) { return workspace_.at_least(bytes, device_, *this); }

  static bool is_pageable(const void* pointer) {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, pointer), "cudaPointerGetAttributes");
    return attributes.type == cudaMemoryTypeUnregistered;
  }

  Device& device_;
  const Waiter& waiter_;
  Buffer<std::byte> partials_;
  Queue queue_;
  std::unique_ptr<Blas> blas_;
  Buffer<std::byte> workspace_;
  const RunOp enqueue_any_ = [this](const Op& op) {
    std::visit([this](const auto& chosen) { this->enqueue(chosen); }, op);
  };
};

class CudaDevice : public Device {
 public:
  CudaDevice(const Gpu& gpu, double timeout)
      : gpu_(gpu), waiter_{{timeout}}, blas_version_(Blas::version()) {
    check(cudaSetDevice(gpu.ordinal), "cudaSetDevice");
  }

  std::string model() const override { return fmt::format("{} ({})", gpu_.name, blas_version_); }
  std::string description() const override { return fmt::format("{}, {}", model(), gpu_.uuid); }
  bool is_host() const override { return false; }
  bool multiplies(DType type) const override {
    return type != DType::kBf16 || gpu_.generation >= 8;
  }

  Index available_bytes() const override {
    size_t available = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&available, &total), "cudaMemGetInfo");
    return static_cast<Index>(available);
  }

  std::unique_ptr<Stream> make_stream(Urgency urgency) override {
    return std::make_unique<CudaStream>(*this, waiter_, urgency);
  }
  std::unique_ptr<Event> make_event() override {
    return std::make_unique<CudaEvent>(waiter_, cudaEventDisableTiming);
  }
  std::unique_ptr<Event> make_timed_event() override {
    return std::make_unique<CudaEvent>(waiter_, cudaEventDefault);
  }
  void begin_label(const char* name) override { nvtxRangePushA(name); }
  void end_label() override { nvtxRangePop(); }
  void check_while_waiting(const std::function<void()>& check) override { waiter_.check = check; }

  // Allocating and freeing may wait for all work on the device.
  void* allocate(Index bytes, Memory memory) override {
    const bool pinned = memory == Memory::kHost;
    const char* call = pinned ? "cudaMallocHost" : "cudaMalloc";
    void* pointer = nullptr;
    const cudaError_t status = waiter_.deadline.guard(call, [&] {
      return pinned ? cudaMallocHost(&pointer, bytes) : cudaMalloc(&pointer, bytes);
    });
    if (status == cudaErrorMemoryAllocation) {
      fail(
          "out of {} memory: {} more is needed{}. Use a smaller --micro-batch or model, and see "
          "that no other job uses {}.",
          pinned ? "pinned host" : "GPU", format_bytes(static_cast<double>(bytes)),
          pinned ? ""
                 : fmt::format(", and {} is free",
                               format_bytes(static_cast<double>(available_bytes()))),
          gpu_.uuid);
    }
    check(status, call);
    return pointer;
  }

  // A failure here repeats an earlier one, which a checked call has reported.
  void release(void* pointer, Memory memory) noexcept override {
    waiter_.deadline.guard("cudaFree", [&] {
      return memory == Memory::kHost ? cudaFreeHost(pointer) : cudaFree(pointer);
    });
  }

 private:
  Gpu gpu_;
  Waiter waiter_;

  std::string blas_version_;
};

}  // namespace
}  // namespace lockstep::ops::cuda

std::unique_ptr<lockstep::Device> lockstep::make_cuda_device(const Gpu& gpu, double timeout) {
  return std::make_unique<ops::cuda::CudaDevice>(gpu, timeout);
}

void* lockstep::native_handle(Stream& stream) {
  return dynamic_cast<ops::cuda::CudaStream&>(stream).handle();
}
