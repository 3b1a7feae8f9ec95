// Takes the place of ops/cuda/ in a build without CUDA.
#include "ops/base/error.h"
#include "ops/gpu.h"

namespace lockstep {

VisibleGpus find_gpus() { return {{}, "this build has no CUDA"}; }

bool reaches_by_nvlink(const Gpu& /*gpu*/, std::span<const std::string> /*bus_ids*/) {
  return false;
}

std::unique_ptr<Device> make_cuda_device(const Gpu& /*gpu*/, const Timeout& /*timeout*/) {
  fail("{}.", find_gpus().why_none);
}

}  // namespace lockstep
