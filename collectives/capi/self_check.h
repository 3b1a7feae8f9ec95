#pragma once

#include "ops/device.h"

namespace lockstep {

// Fails unless the device's codecs give the very bits of the CPU's, without which replicas drift.
void check_codecs(Device& device);

}  // namespace lockstep
