#include "ops/base/error.h"
#include "ops/cuda/kernels.h"

namespace lockstep::ops::cuda {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  fail("{} failed: {} ({}).", call, cudaGetErrorString(status), cudaGetErrorName(status));
}

}  // namespace lockstep::ops::cuda
