#pragma once

#include <memory>
#include <span>

#include "collectives/allreduce.h"
#include "collectives/transport.h"

// `members` are ranks of the world, and their places in that list are the ranks of the group.
namespace lockstep {

// For memory that the host may touch and a stream that has no work pending.
std::unique_ptr<Transport> make_mpi_transport(std::span<const int> members);

bool mpi_takes_device_pointers();

// MPI's own allreduce.
std::unique_ptr<Allreduce> make_mpi_allreduce(std::span<const int> members, double timeout);

}  // namespace lockstep
