#include <array>

#include "ops/cuda/kernels.h"
#include "ops/error.h"
#include "ops/gpu.h"
#include "ops/shared_library.h"

namespace lockstep {
namespace {

std::string spelled(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    const bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += fmt::format("{}{:02x}", dash ? "-" : "", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

}  // namespace

VisibleGpus find_gpus() {
  int count = 0;  // Without a driver the call leaves it unwritten.
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0) {
    return {{},
            status == cudaErrorInsufficientDriver
                ? fmt::format("there is no NVIDIA driver for CUDA {}", CUDART_VERSION / 1000)
                : cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status)};
  }
  VisibleGpus visible;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    std::array<char, 32> bus_id{};
    ops::cuda::check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
    ops::cuda::check(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), ordinal),
                     "cudaDeviceGetPCIBusId");
    visible.gpus.push_back(
        {ordinal, properties.name, spelled(properties.uuid), bus_id.data(), properties.major});
  }
  return visible;
}

// NVML comes with the driver, and its header not with every toolkit. Its calls return 0 on success.
bool has_nvlink(const Gpu& gpu) {
  constexpr unsigned kMostLinks = 36;
  try {
    const SharedLibrary nvml("libnvidia-ml.so.1");
    const auto find_device =
        nvml.find<int(const char*, void**)>("nvmlDeviceGetHandleByPciBusId_v2");
    const auto link_state = nvml.find<int(void*, unsigned, int*)>("nvmlDeviceGetNvLinkState");
    if (nvml.find<int()>("nvmlInit_v2")() != 0) return false;
    void* device = nullptr;
    bool found = false;
    if (find_device(gpu.bus_id.c_str(), &device) == 0) {
      for (unsigned link = 0; link < kMostLinks && !found; ++link) {
        int active = 0;
        found = link_state(device, link, &active) == 0 && active == 1;
      }
    }
    nvml.find<int()>("nvmlShutdown")();
    return found;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace lockstep
