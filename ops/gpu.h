#pragma once

#include <optional>
#include <vector>

#include "ops/base/watchdog.h"
#include "ops/device.h"

// Finds and opens GPUs. A build without CUDA finds none.
namespace lockstep {

struct Gpu {
  int ordinal = 0;
  std::string name;
  std::string uuid;
  std::string bus_id;
  int generation = 0;  // The major number of its compute capability.
};

struct VisibleGpus {
  std::vector<Gpu> gpus;
  std::string why_none;
};

VisibleGpus find_gpus();

// Whether NVLink joins it to each of the others. False where the driver will not say.
bool reaches_by_nvlink(const Gpu& gpu, std::span<const std::string> bus_ids);

// A wait for the device fails after `timeout` seconds.
std::unique_ptr<Device> make_cuda_device(const Gpu& gpu, const Timeout& timeout);

// The cudaStream_t of a stream of a CUDA device, for libraries that queue work on it.
void* native_handle(Stream& stream);

}  // namespace lockstep
