#include "ops/cuda/stream.h"

#include "ops/base/trace.h"

namespace lockstep::ops::cuda {
namespace {

constexpr Index kLoweringBytes = Index{128} << 20;

bool is_pageable(const void* pointer) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "cudaPointerGetAttributes");
  return attributes.type == cudaMemoryTypeUnregistered;
}

}  // namespace

CudaStream::CudaStream(Device& device, const Waiter& waiter, const Plans& plans, Priority priority)
    : device_(device),
      waiter_(waiter),
      plans_(plans),
      partials_(device, kPartialBytes),
      enqueue_any_([this](const Op& op) {
        std::visit([this](const auto& chosen) { this->enqueue(chosen); }, op);
      }) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  check(cudaStreamCreateWithPriority(&queue_.stream, cudaStreamNonBlocking,
                                     priority == Priority::kHigh ? greatest : least),
        "cudaStreamCreateWithPriority");
  queue_.partials = partials_.span().data();
  trace = device.trace;
}

CudaStream::~CudaStream() {
  waiter_.deadline.guard("cublasDestroy", [this] { blas_.reset(); });
  cudaStreamDestroy(queue_.stream);
}

void CudaStream::run(const Op& op) {
  const TraceSpan span(*this, op);
  const auto plan = may_have_plan(op) ? plans_.find(name_of(op)) : plans_.end();
  run(op, plan == plans_.end() ? nullptr : plan->second.get());
}

void CudaStream::run(const Op& op, const Plan* plan) {
  // A launch blocks if the queue is full, or if its kernel must be loaded while others run.
  waiter_.deadline.guard("a launch on the GPU", [&] {
    if (plan == nullptr) return enqueue_any_(op);
    plan->run(queue_, op, Workspace(workspace(plan->workspace_bytes())));
  });
}

void CudaStream::record(Event& event) {
  check(cudaEventRecord(CudaEvent::of(event), queue_.stream), "cudaEventRecord");
}

void CudaStream::wait(Event& event) {
  check(cudaStreamWaitEvent(queue_.stream, CudaEvent::of(event), 0), "cudaStreamWaitEvent");
}

void CudaStream::synchronize() {
  waiter_.until([this] { return is_done(cudaStreamQuery(queue_.stream)); });
}

void CudaStream::enqueue(const Zero& op) {
  if (op.bytes.empty()) return;
  check(cudaMemsetAsync(op.bytes.data(), 0, op.bytes.size(), queue_.stream), "cudaMemsetAsync");
}

void CudaStream::enqueue(const Copy& op) {
  if (op.from.empty()) return;
  // A copy from or to pageable memory may wait for the stream, where nothing could interrupt it.
  if (is_pageable(op.from.data()) || is_pageable(op.to.data())) synchronize();
  check(cudaMemcpyAsync(op.to.data(), op.from.data(), op.from.size(), cudaMemcpyDefault,
                        queue_.stream),
        "cudaMemcpyAsync");
}

void CudaStream::enqueue(const Matmul& op) {
  if (!blas_) blas_ = std::make_unique<Blas>(device_, queue_);
  blas_->multiply(op);
  if (!op.epilogue.empty()) enqueue(Pointwise{op.out, op.out, op.epilogue});
}

void CudaStream::enqueue(const Convolve& op) {
  const Index patch = op.window.patch() * element_bytes(DType::kFp32);
  const Index all = op.samples() * op.window.pixels_out() * patch;
  lower(op, workspace(std::max(patch, std::min(all, kLoweringBytes))), enqueue_any_);
}

// Each product serves one head of as many samples as fit.
void CudaStream::enqueue(const Attention& op) {
  AttentionTiling tiling{.queries = 256};
  tiling.samples = std::clamp<Index>(kLoweringBytes / workspace_bytes(op, tiling), 1, op.samples());
  const Bytes room = workspace(workspace_bytes(op, tiling));
  for (Index first = 0; first < op.samples(); first += tiling.samples) {
    const Range samples{first, std::min(first + tiling.samples, op.samples())};
    for (Index head = 0; head < op.kv_heads; ++head)
      lower(op, samples, head, tiling, room, enqueue_any_);
  }
}

}  // namespace lockstep::ops::cuda
