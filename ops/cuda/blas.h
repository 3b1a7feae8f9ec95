#pragma once

#include <library_types.h>

#include "ops/buffer.h"
#include "ops/cuda/kernels.h"

namespace lockstep::ops::cuda {

inline cudaDataType cuda_type(DType type) {
  return type == DType::kBf16 ? CUDA_R_16BF : type == DType::kFp16 ? CUDA_R_16F : CUDA_R_32F;
}

// cuBLAS products for one stream. Its own handle and workspace keep cuBLAS deterministic.
class Blas {
 public:
  static constexpr Index kWorkspaceBytes = Index{32} << 20;  // What NVIDIA advises from Hopper on.

  Blas(Device& device, const Queue& queue);
  ~Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;

  // Fails if cuBLAS cannot be loaded. Otherwise returns its version, which decides the bits.
  static std::string version();

  void multiply(const Matmul& op);  // Ignores the op's epilogue.

 private:
  struct Library;

  Buffer<std::byte> workspace_;
  std::unique_ptr<Library> library_;
};

}  // namespace lockstep::ops::cuda
