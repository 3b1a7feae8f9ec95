#pragma once

#include "collectives/transport.h"
#include "ops/device.h"

namespace lockstep {

// Serves a stream through a transport that knows nothing of streams. Unless that can take the
// device's pointers, the bytes go through pinned host memory.
std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<Transport> inner, Device& device,
                                                 Stream& stream, bool takes_device_pointers);

}  // namespace lockstep
