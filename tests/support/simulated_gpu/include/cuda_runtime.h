// Takes the place of CUDA's header when g++ compiles kernels.
#pragma once

#include <cuda_runtime_api.h>
#include <vector_functions.h>

#include <cmath>
#include <cstring>
#include <tuple>

#include "tests/support/simulated_gpu/traffic.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's names.
#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static  // Blocks run one at a time.
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

inline constexpr simulated::BuiltIn<simulated::thread_number> threadIdx;
inline constexpr simulated::BuiltIn<simulated::block_number> blockIdx;
inline constexpr simulated::BuiltIn<simulated::grid_blocks> gridDim;

inline void __syncthreads() { simulated::meet_block(); }

inline float __fdividef(float a, float b) { return a * (1 / b); }

inline unsigned __ballot_sync(unsigned mask, int bit) { return simulated::ballot(mask, bit != 0); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = simulated::shuffle(mask, bits, (threadIdx.x % 32) ^ distance);
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// The linker's marks around the program's constants and its zeroed statics.
extern "C" char __executable_start[], __bss_start[], _end[];

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  using Call = std::pair<void (*)(Parameters...), std::tuple<Parameters...>>;
  return simulated::launch(
      *config,
      {simulated::cost_of(arguments...),
       std::make_shared<Call>(kernel, std::tuple<Parameters...>(arguments...)), sizeof(Call),
       [](const void* erased) {
         const Call& call = *static_cast<const Call*>(erased);
         std::apply(call.first, call.second);
       },
       __executable_start, __bss_start, _end});
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
