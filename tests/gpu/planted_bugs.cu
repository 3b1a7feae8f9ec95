// Kernels with one bug each, which the simulated GPU must catch.
#include "tests/gpu/planted_bugs.h"

#include "ops/cuda/launch.cuh"

namespace lockstep::test {
namespace {

using namespace ops::cuda;

LOCKSTEP_KERNEL reverse(Bug bug, const float* in, float* out) {
  __shared__ float tile[kThreads];
  const unsigned me = threadIdx.x;
  if (bug == Bug::kMisaligned) *reinterpret_cast<float4*>(out + 1) = {};
  if (bug != Bug::kUnwrittenShared || me != 7) tile[me] = in[bug == Bug::kPastTheEnd ? me + 1 : me];
  if (bug == Bug::kEarlyExit && me >= 100) return;
  if (bug != Bug::kNoBarrier) __syncthreads();
  float value = tile[kThreads - me - (bug == Bug::kPastSharedEnd ? 0 : 1)];
  if (bug == Bug::kDivergentShuffle && me % 2 == 0) value = __shfl_xor_sync(kAllLanes, value, 2);
  out[bug == Bug::kSameTarget ? me / 2 : me] = value;
}

}  // namespace

void reverse_256(Bug bug, void* stream, const float* in, float* out) {
  const Index blocks = bug == Bug::kHugeGrid ? Index{1} << 31 : bug == Bug::kBlocksOverlap ? 2 : 1;
  launch({static_cast<cudaStream_t>(stream)}, "reverse", reverse, blocks, bug, in, out);
}

}  // namespace lockstep::test
