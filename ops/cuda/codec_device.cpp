#include "ops/codec_device.h"

#include "ops/cuda/waiting.h"

namespace lockstep {
namespace {

using ops::cuda::check;
using ops::cuda::CudaEvent;
using ops::cuda::Waiter;

class GpuCodecStream : public Stream {
 public:
  GpuCodecStream(const Waiter& waiter, cudaStream_t stream, bool owns)
      : waiter_(waiter), queue_{stream}, owns_(owns) {}
  ~GpuCodecStream() override {
    if (owns_) cudaStreamDestroy(queue_.stream);
  }
  GpuCodecStream(const GpuCodecStream&) = delete;
  GpuCodecStream& operator=(const GpuCodecStream&) = delete;

  cudaStream_t handle() const { return queue_.stream; }

  void run(const Op& op) override {
    if (const auto* copy = std::get_if<ops::Copy>(&op)) {
      if (copy->from.empty()) return;
      check(cudaMemcpyAsync(copy->to.data(), copy->from.data(), copy->from.size(),
                            cudaMemcpyDefault, handle()),
            "cudaMemcpyAsync");
    } else if (const auto* encode = std::get_if<ops::Encode>(&op)) {
      ops::cuda::run(queue_, *encode);
    } else {
      ops::cuda::run(queue_, std::get<ops::DecodeSum>(op));
    }
  }
  void record(Event& event) override {
    check(cudaEventRecord(CudaEvent::of(event), handle()), "cudaEventRecord");
  }
  void wait(Event& event) override {
    check(cudaStreamWaitEvent(handle(), CudaEvent::of(event), 0), "cudaStreamWaitEvent");
  }
  void synchronize() override {
    waiter_.until([this] { return ops::cuda::is_done(cudaStreamQuery(handle())); });
  }

 private:
  const Waiter& waiter_;
  ops::cuda::Queue queue_;
  bool owns_;
};

class GpuCodecDevice : public CodecDevice {
 public:
  explicit GpuCodecDevice(int ordinal) : ordinal_(ordinal) {
    check(cudaSetDevice(ordinal), "cudaSetDevice");
  }

  bool is_host() const override { return false; }

  std::unique_ptr<Stream> make_stream(Priority /*priority*/) override {
    int least = 0;
    int greatest = 0;
    cudaStream_t stream = nullptr;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
          "cudaStreamCreateWithPriority");
    return std::make_unique<GpuCodecStream>(waiter_, stream, true);
  }
  std::unique_ptr<Event> make_event() override {
    return std::make_unique<CudaEvent>(waiter_, cudaEventDisableTiming);
  }

  std::unique_ptr<Stream> enter(void* stream) override {
    check(cudaSetDevice(ordinal_), "cudaSetDevice");
    return std::make_unique<GpuCodecStream>(waiter_, static_cast<cudaStream_t>(stream), false);
  }
  void* handle_of(Stream& stream) const override {
    return static_cast<GpuCodecStream&>(stream).handle();
  }

  void* allocate(Index bytes, Memory memory) override {
    void* pointer = nullptr;
    if (memory == Memory::kHost) check(cudaMallocHost(&pointer, bytes), "cudaMallocHost");
    if (memory == Memory::kDevice) check(cudaMalloc(&pointer, bytes), "cudaMalloc");
    return pointer;
  }
  void release(void* pointer, Memory memory) noexcept override {
    memory == Memory::kHost ? cudaFreeHost(pointer) : cudaFree(pointer);
  }

 private:
  int ordinal_;
  // The caller's own time-out should come first: PyTorch waits up to half an hour for a peer.
  Waiter waiter_{{3600}};
};

}  // namespace

std::unique_ptr<CodecDevice> make_cuda_codec_device(int ordinal) {
  return std::make_unique<GpuCodecDevice>(ordinal);
}

}  // namespace lockstep
