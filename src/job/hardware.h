#pragma once

#include <memory>

#include "collectives/communicator.h"
#include "src/job/flags.h"
#include "src/job/job.h"

// Gives each rank its device.
namespace lockstep {

enum class DeviceChoice { kAuto, kCpu, kCuda };

struct HardwareSettings {
  DeviceChoice device = DeviceChoice::kAuto;
  Backend backend = Backend::kAuto;
  Index threads = 0;  // 0: this rank's share of the cores.
  double timeout = 0;
  double heartbeat_timeout = 30;
  bool share_gpus = false;
};

struct Hardware {
  std::unique_ptr<Device> device;
  Backend backend = Backend::kAuto;
  Topology topology;
  int threads = 1;                   // Beside a GPU they prepare batches.
  bool multiplies_bf16 = false;      // On every rank.
  std::vector<std::string> remarks;  // Why it is not what the user may have hoped for.

  NativeSum native_sum() const { return lockstep::native_sum(*device, backend, topology.ranks()); }
};

void add_hardware_flags(cli::Flags& flags, HardwareSettings& settings);

// Every rank calls these. All get the same kind of device.
Hardware open_hardware(Job& job, const HardwareSettings& settings);
void print_ranks(const Job& job, const Hardware& hardware);

}  // namespace lockstep
