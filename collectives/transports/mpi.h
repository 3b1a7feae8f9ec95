#pragma once

#include <mpi.h>

#include "collectives/process_group.h"

namespace lockstep::mpi {

// The ranks of an MPI communicator, all of which call this. Its own messages are left alone.
ProcessGroup make_group(MPI_Comm communicator, const Timeout& timeout, std::string node_label = "");

class MpiError : public Error {
 public:
  using Error::Error;
};

void check(int status, const char* call);

}  // namespace lockstep::mpi
