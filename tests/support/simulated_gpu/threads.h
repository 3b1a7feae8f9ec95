#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string>

// What kernels see of the simulated GPU. Grids and blocks have one dimension.
namespace simulated {

unsigned thread_number();
unsigned block_number();
unsigned grid_blocks();

template <unsigned (*kRead)()>
struct BuiltIn {
  struct {
    operator unsigned() const { return kRead(); }
  } x;
};

void meet_block();
unsigned ballot(unsigned mask, bool bit);
std::uint64_t shuffle(unsigned mask, std::uint64_t value, unsigned from_lane);

// What a piece of work would cost on a real GPU.
struct Launch {
  std::string name;
  double bytes = 0;  // That it must read and write. Below 0: unknown.
  int count = 1;
  bool is_aligned = true;  // For tensor cores, if it is a product.
  long workspace = 0;      // The bytes that a call of cuDNN asks for.
};

struct Kernel {
  Launch cost;
  std::shared_ptr<const void> arguments;
  size_t argument_bytes;
  void (*body)(const void* arguments);
  const char* constants;  // They end where shared memory begins.
  const char* shared;
  const char* shared_end;
};

cudaError_t launch(const cudaLaunchConfig_t& config, const Kernel& kernel);

}  // namespace simulated
