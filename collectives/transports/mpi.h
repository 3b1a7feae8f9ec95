#pragma once

#include <memory>

#include "collectives/executor.h"

// Every rank calls these, with the world's group.
namespace lockstep {

// For memory that the host may touch and a stream that has no work pending.
std::unique_ptr<Transport> make_mpi_transport(const Group& group);

// MPI's own allreduce.
std::unique_ptr<Allreduce> make_mpi_allreduce(const Group& group);

}  // namespace lockstep
