// How kernels are started, and how their threads share work.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "ops/cuda/kernels.h"

// The second bound limits each thread's registers. A kernel that needs more would spill, which
// ptxas reports.
#define LOCKSTEP_KERNEL_OF(threads) \
  __global__ __launch_bounds__(threads, ::lockstep::ops::cuda::kResidentBlocks<threads>) void
#define LOCKSTEP_KERNEL LOCKSTEP_KERNEL_OF(::lockstep::ops::cuda::kThreads)
#define LOCKSTEP_LANES __device__ __forceinline__
#define LOCKSTEP_LAMBDA

namespace lockstep::ops::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // In a block, unless its kernel says otherwise.
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffff;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr bool kIsBlackwell = true;  // Or newer.
#else
constexpr bool kIsBlackwell = false;
#endif

// At least so many threads fit on a multiprocessor. 1,024 have 64 registers each, and are half of
// what an A100 or an H100 can hold. Code for Blackwell would spill at that, and gets 80.
constexpr int kResidentThreads = kIsBlackwell ? 768 : 1024;
template <int kBlockThreads>
constexpr int kResidentBlocks = std::max(1, kResidentThreads / kBlockThreads);

// This fills any GPU several times. Grids depend on shapes alone, as must the order of sums.
constexpr Index kMostBlocks = Index{1} << 12;

constexpr Index blocks_for(Index threads) {
  return std::min(ceil_div(threads, kThreads), Index{kMostBlocks});
}

// Every launch goes through here.
template <int kBlockThreads = kThreads, class... Parameters, class... Arguments>
void launch(const Queue& queue, const char* name, void (*kernel)(Parameters...), Index blocks,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kBlockThreads);
  config.stream = queue.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

LOCKSTEP_LANES int lane() { return static_cast<int>(threadIdx.x % kWarp); }

// A team is kTeam neighbouring threads. One that is larger than a warp is a whole block.
template <int kTeam>
constexpr Index kTeamsInBlock = kTeam > kWarp ? 1 : kThreads / kTeam;

// A grid-stride loop: a team calls body(i) for each i below `count`.
template <int kTeam = 1, class Body>
LOCKSTEP_LANES void for_each_item(Index count, const Body& body) {
  constexpr Index kTeams = kTeamsInBlock<kTeam>;
  for (Index i = blockIdx.x * kTeams + threadIdx.x / kTeam; i < count; i += gridDim.x * kTeams) {
    body(i);
  }
}

// The same with no loop, on a grid of grid_of_teams<kTeam>(count). That takes fewer registers,
// since the compiler keeps nothing for a next turn. A grid has room for 2^31 blocks.
template <int kTeam = 1, class Body>
LOCKSTEP_LANES void for_own_item(Index count, const Body& body) {
  const Index i = blockIdx.x * kTeamsInBlock<kTeam> + threadIdx.x / kTeam;
  if (i < count) body(i);
}

template <int kTeam = 1>
constexpr Index grid_of_teams(Index count) {
  return ceil_div(count, kTeamsInBlock<kTeam>);
}

// Combines one value from each thread of a warp or a block, and gives all of them the result.
// `combine` must be commutative, so that all get the same bits.
template <int kTeam, class T, class Combiner>
LOCKSTEP_LANES T reduce(T value, const Combiner& combine) {
  const auto among = [&](int threads) {
#pragma unroll
    for (int distance = threads / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  };
  among(kWarp);
  if constexpr (kTeam > kWarp) {
    __shared__ T of_warps[kTeam / kWarp];
    if (lane() == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warps[lane() % (kTeam / kWarp)];
    __syncthreads();  // The next call writes there again.
    among(kTeam / kWarp);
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
