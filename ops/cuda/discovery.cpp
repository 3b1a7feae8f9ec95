#include <array>

#include "ops/base/error.h"
#include "ops/base/shared_library.h"
#include "ops/cuda/kernels.h"
#include "ops/gpu.h"

namespace lockstep {
namespace {

std::string canonical_spec(const cudaUUID_t& uuid) {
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
    visible.gpus.push_back({ordinal, properties.name, canonical_spec(properties.uuid),
                            bus_id.data(), properties.major});
  }
  return visible;
}

// NVML comes with the driver, and its header not with every toolkit. Its calls return 0 on success.
bool reaches_by_nvlink(const Gpu& gpu, std::span<const std::string> bus_ids) {
  constexpr int kNvLinkCapability = 2;
  try {
    const SharedLibrary nvml("libnvidia-ml.so.1");
    const auto find_device =
        nvml.find<int(const char*, void**)>("nvmlDeviceGetHandleByPciBusId_v2");
    const auto peer_status = nvml.find<int(void*, void*, int, int*)>("nvmlDeviceGetP2PStatus");
    if (nvml.find<int()>("nvmlInit_v2")() != 0) return false;
    void* mine = nullptr;
    bool reaches = find_device(gpu.bus_id.c_str(), &mine) == 0;
    for (const std::string& bus_id : bus_ids) {
      void* other = nullptr;
      int status = -1;
      reaches = reaches && find_device(bus_id.c_str(), &other) == 0 &&
                peer_status(mine, other, kNvLinkCapability, &status) == 0 && status == 0;
    }
    nvml.find<int()>("nvmlShutdown")();
    return reaches;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace lockstep
