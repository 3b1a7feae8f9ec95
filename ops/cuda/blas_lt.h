#pragma once

#include <memory>

#include "ops/cuda/kernels.h"

namespace lockstep::ops::cuda {

// cuBLASLt, which is loaded at run time.
class BlasLt {
 public:
  // One algorithm, for products of one shape, layout and epilogue.
  class Algorithm {
   public:
    virtual ~Algorithm() = default;
    virtual Index workspace_bytes() const = 0;
    virtual void multiply(const Queue& queue, const Matmul& op, void* workspace) const = 0;
  };

  BlasLt();
  ~BlasLt();

  // Returns null if cuBLASLt has no algorithm. The epilogue must have a bias of the result's type
  // or none, no residual, and no activation other than relu or the tanh form of gelu.
  std::unique_ptr<Algorithm> algorithm_for(const Matmul& op) const;

 private:
  struct Library;
  class Heuristic;

  std::unique_ptr<Library> library_;
};

}  // namespace lockstep::ops::cuda
