// The calls of the CUDA runtime and of NVML that concern devices and memory.
#include <array>
#include <cstring>
#include <sstream>
#include <vector>

#include "tests/support/simulated_gpu/machine.h"

namespace simulated {
namespace {

int current = -1;
std::array<char, 64> handles;

std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  const long count = setting("SIMULATED_GPUS", 4);
  if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(chosen);
    for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < count; list.ignore()) gpus.push_back(gpu);
  } else {
    for (int gpu = 0; gpu < count; ++gpu) gpus.push_back(gpu);
  }
  return gpus;
}

std::string identity_of(int ordinal) {
  const char* node = std::getenv("LOCKSTEP_NODE");
  return fmt::format("{:02}{:<14.14}", visible_gpus().at(ordinal), node == nullptr ? "" : node);
}

void copy(void* to, const void* from, size_t bytes) {
  if (place_of(from) == Place::kDevice) touch(from, bytes, Use::kCopy);
  if (place_of(to) == Place::kDevice) touch(to, bytes, Use::kWrite);
  std::memcpy(to, from, bytes);
}

}  // namespace

std::string identity_of_current_gpu() {
  require(current >= 0, "a GPU is used before cudaSetDevice, so all ranks would take the first");
  return identity_of(current);
}

}  // namespace simulated

using namespace simulated;

cudaError_t cudaGetDeviceCount(int* count) {
  if (visible_gpus().empty()) return cudaErrorNoDevice;
  *count = static_cast<int>(visible_gpus().size());
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  *properties = {.name = "Simulated GPU", .major = 9};
  std::memcpy(properties->uuid.bytes, identity_of(ordinal).data(), sizeof(properties->uuid.bytes));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int ordinal) {
  std::snprintf(text, length, "0000:%02x:00.0", visible_gpus().at(ordinal));
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  if (ordinal < 0 || ordinal >= std::ssize(visible_gpus())) return cudaErrorInvalidDevice;
  current = ordinal;
  return cudaSuccess;
}

const char* cudaGetErrorName(cudaError_t /*error*/) { return "simulated"; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    default: return "another error";
  }
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = device_bytes_free();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  identity_of_current_gpu();
  *pointer = allocate_device(bytes);
  return *pointer == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  drain_and_join_all();
  release_device(pointer);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  *pointer = std::memset(std::malloc(bytes), 0xff, bytes);
  note_pinned(*pointer, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  drain_and_join_all();
  note_pinned(pointer, 0);
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Place place = place_of(pointer);
  attributes->type = place == Place::kDevice   ? cudaMemoryTypeDevice
                     : place == Place::kPinned ? cudaMemoryTypeHost
                                               : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// With pageable memory CUDA may block or not. Not blocking is the worse for a careless caller.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  require(kind == cudaMemcpyDefault, "only cudaMemcpyDefault is simulated");
  require(static_cast<char*>(to) + bytes <= from || static_cast<const char*>(from) + bytes <= to,
          "a copy overlaps itself");
  const bool reads = place_of(from) == Place::kDevice;
  const bool writes = place_of(to) == Place::kDevice;
  if (only_counts() && !writes) std::memset(to, 0, bytes);
  enqueue(stream,
          {writes && !reads ? "upload" : "copy",
           static_cast<double>(bytes) * (reads && writes ? 2 : 1)},
          [=] { copy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  enqueue(stream, {"memset", static_cast<double>(bytes)}, [=] {
    touch(pointer, bytes, Use::kWrite);
    std::memset(pointer, value, bytes);
  });
  return cudaSuccess;
}

extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, char** device) {
  *device = &handles.at(std::strtol(bus_id + 5, nullptr, 16));
  return 0;
}

int nvmlDeviceGetP2PStatus(const char* one, const char* other, int capability, int* status) {
  constexpr int kNvLink = 2;
  constexpr int kNotSupported = 5;
  const long joined = setting("SIMULATED_NVLINK", 1);
  *status =
      capability != kNvLink || (one - handles.data()) / joined == (other - handles.data()) / joined
          ? 0
          : kNotSupported;
  return 0;
}
}
