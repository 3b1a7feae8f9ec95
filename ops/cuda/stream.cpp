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

// How many columns of a right operand of another type are converted at a time.
Index converted_columns(const Matmul& op) {
  const Index fitting = kLoweringBytes / (op.depth() * element_bytes(op.left.matrix.type));
  return std::min(op.out.columns, std::max<Index>(64, fitting / 64 * 64));
}

// Each product serves one head of as many samples as fit.
AttentionTiling tiling_of(const Attention& op) {
  AttentionTiling tiling{.queries = 256};
  tiling.samples = std::clamp<Index>(kLoweringBytes / workspace_bytes(op, tiling), 1, op.samples());
  return tiling;
}

}  // namespace

Index CudaStream::fallback_workspace(const Op& op) {
  if (const auto* attention = std::get_if<Attention>(&op))
    return workspace_bytes(*attention, tiling_of(*attention));
  if (const auto* convolution = std::get_if<Convolve>(&op)) {
    const Index patch = convolution->window.patch() * element_bytes(DType::kFp32);
    const Index all = convolution->samples() * convolution->window.pixels_out() * patch;
    return std::max(patch, std::min(all, kLoweringBytes));
  }
  const auto* product = std::get_if<Matmul>(&op);
  if (product == nullptr || product->left.matrix.type == product->right.matrix.type) return 0;
  return product->depth() * converted_columns(*product) * element_bytes(product->left.matrix.type);
}

CudaStream::CudaStream(Device& device, const Waiter& waiter, const Plans& plans, Priority priority)
    : device_(device), waiter_(waiter), plans_(plans), enqueue_any_([this](const Op& op) {
        std::visit([this](const auto& chosen) { this->enqueue(chosen); }, op);
      }) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  check(cudaStreamCreateWithPriority(&queue_.stream, cudaStreamNonBlocking,
                                     priority == Priority::kHigh ? greatest : least),
        "cudaStreamCreateWithPriority");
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
  op.left.matrix.type == op.right.matrix.type ? blas_->multiply(op) : convert_and_multiply(op);
  if (!op.epilogue.empty()) enqueue(Pointwise{op.out, op.out, op.epilogue});
}

// cuBLAS wants operands of one type.
void CudaStream::convert_and_multiply(const Matmul& op) {
  const Bytes scratch = workspace(fallback_workspace(op));
  for_each_piece(op.out.columns, converted_columns(op), [&](Range columns) {
    Matmul strip = op;
    strip.right = op.right.block({0, op.depth()}, columns);
    strip.out = op.out.column_range(columns);
    const Tensor converted(scratch.data(), op.left.matrix.type, strip.right.matrix.rows,
                           strip.right.matrix.columns);
    enqueue(cast(std::exchange(strip.right.matrix, converted), converted));
    blas_->multiply(strip);
  });
}

void CudaStream::enqueue(const Convolve& op) {
  lower(op, workspace(fallback_workspace(op)), enqueue_any_);
}

void CudaStream::enqueue(const Attention& op) {
  const AttentionTiling tiling = tiling_of(op);
  const Bytes buffer = workspace(workspace_bytes(op, tiling));
  for (Index first = 0; first < op.samples(); first += tiling.samples) {
    const Range samples{first, std::min(first + tiling.samples, op.samples())};
    for (Index head = 0; head < op.kv_heads; ++head)
      lower(op, samples, head, tiling, buffer, enqueue_any_);
  }
}

}  // namespace lockstep::ops::cuda
