#pragma once

#include "collectives/transport.h"
#include "ops/device.h"

namespace lockstep {

// Serves a stream through a transport that knows nothing of streams, by way of pinned host memory.
// An MPI that was built for CUDA gets no device pointers either: it cannot say whether the network
// in use takes them.
std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<Transport> inner, Device& device,
                                                 Stream& stream);

}  // namespace lockstep
