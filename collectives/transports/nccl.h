#pragma once

#include "collectives/allreduce.h"
#include "collectives/transport.h"
#include "collectives/world.h"

namespace lockstep {

// Empty if NCCL can be loaded, and else the reason why not.
std::string nccl_obstacle();

// Every rank calls these, with a CUDA device of its own.
std::unique_ptr<Transport> make_nccl_transport(const World& world, Device& device, Stream& stream);
std::unique_ptr<Allreduce> make_nccl_allreduce(const World& world, Device& device, Stream& stream);

}  // namespace lockstep
