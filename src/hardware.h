#pragma once

#include <memory>

#include "collectives/world.h"
#include "ops/device.h"
#include "src/cli/flags.h"

// Gives each rank its device.
namespace lockstep {

enum class DeviceChoice { kAuto, kCpu, kCuda };

struct HardwareSettings {
  DeviceChoice device = DeviceChoice::kAuto;
  Index threads = 0;  // 0: this rank's share of the cores.
  double timeout = 0;
};

void add_hardware_flags(cli::Flags& flags, HardwareSettings& settings);

// Every rank calls these.
std::unique_ptr<Device> open_device(World& world, const HardwareSettings& settings);
void print_ranks(const World& world, const Device& device);

}  // namespace lockstep
