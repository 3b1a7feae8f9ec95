// How kernels are started, and how their threads share work.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "ops/cuda/kernels.h"

// Asking for only two resident blocks keeps ptxas from spilling registers to fit more.
#define LOCKSTEP_KERNEL __global__ __launch_bounds__(::lockstep::ops::cuda::kThreads, 2) void
#define LOCKSTEP_LANES __device__ __forceinline__
#define LOCKSTEP_LAMBDA

namespace lockstep::ops::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffff;

// Enough to fill any GPU several times. A grid depends on shapes alone, as must the order of sums.
constexpr Index kMostBlocks = Index{1} << 12;

constexpr Index blocks_for(Index threads) {
  return std::min(ceil_div(threads, kThreads), Index{kMostBlocks});
}

// Every launch goes through here.
template <class... Parameters, class... Arguments>
void launch(const Queue& queue, const char* name, void (*kernel)(Parameters...), Index blocks,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = queue.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

LOCKSTEP_LANES int lane() { return static_cast<int>(threadIdx.x % kWarp); }

// Calls body(i) for each i below `count`, on a team of kTeam neighbouring threads.
template <int kTeam = 1, class Body>
LOCKSTEP_LANES void for_each_item(Index count, const Body& body) {
  constexpr Index kTeams = kThreads / kTeam;
  for (Index i = blockIdx.x * kTeams + threadIdx.x / kTeam; i < count; i += gridDim.x * kTeams) {
    body(i);
  }
}

// Combines one value from each thread of a warp or a block, and gives all of them the result.
// `combine` must be commutative, so that all get the same bits.
template <int kTeam, class T, class Combine>
LOCKSTEP_LANES T reduce(T value, const Combine& combine) {
  static_assert(kTeam == kWarp || kTeam == kThreads);
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if constexpr (kTeam == kThreads) {
    __shared__ T of_warps[kWarps];
    if (lane() == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warps[warp]);
    __syncthreads();  // The next call writes there again.
  }
  return value;
}

template <int kTeam, class T>
LOCKSTEP_LANES T sum_over(T value) {
  return reduce<kTeam>(value, [](T a, T b) { return a + b; });
}

template <int kTeam, class T>
LOCKSTEP_LANES T largest_over(T value) {
  return reduce<kTeam>(value, [](T a, T b) { return a < b ? b : a; });
}

}  // namespace lockstep::ops::cuda
