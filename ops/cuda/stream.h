#pragma once

#include "ops/cuda/blas.h"
#include "ops/cuda/plan.h"
#include "ops/cuda/waiting.h"
#include "ops/lowering.h"

namespace lockstep::ops::cuda {

class CudaStream : public Stream {
 public:
  CudaStream(Device& device, const Waiter& waiter, const Plans& plans, Priority priority);
  ~CudaStream() override;
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  const Queue& queue() const { return queue_; }
  Index workspace_size() const { return workspace_.size(); }  // It grows as ops need more.
  // The workspace that the op takes without a plan, and what a stream that computes takes beside
  // it.
  static Index fallback_workspace(const Op& op);
  static constexpr Index kOwnBytes = kPartialBytes + Blas::kWorkspaceBytes;

  // Uses the op's plan if the device has adopted one.
  void run(const Op& op) override;
  // With a null plan, it uses the fallback: cuBLAS and Lockstep's own kernels.
  void run(const Op& op, const Plan* plan);

  void record(Event& event) override;
  void wait(Event& event) override;
  void synchronize() override;

 private:
  template <class Chosen>
  void enqueue(const Chosen& op) {
    if constexpr (ColumnOp<Chosen> || std::is_same_v<Chosen, ReduceSum>)
      queue_.partials = partials_.at_least(kPartialBytes, device_, *this).data();
    cuda::run(queue_, op);
  }
  void enqueue(const Zero& op);
  void enqueue(const Copy& op);
  void enqueue(const Matmul& op);
  void enqueue(const Convolve& op);
  void enqueue(const Attention& op);
  void convert_and_multiply(const Matmul& op);
  Bytes workspace(Index bytes) { return workspace_.at_least(bytes, device_, *this); }

  Device& device_;
  const Waiter& waiter_;
  const Plans& plans_;
  Buffer<std::byte> partials_;
  Queue queue_;
  std::unique_ptr<Blas> blas_;
  Buffer<std::byte> workspace_;
  const RunOp enqueue_any_;
};

}  // namespace lockstep::ops::cuda
