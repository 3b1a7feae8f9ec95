// What the files that call HDF5 share.
#pragma once

#include <hdf5.h>

#include "io/hdf5.h"

namespace lockstep::io::hdf5 {

// The innermost message, or the system's own if the disk is at fault.
std::string last_error();

template <class Status>
Status checked(Status status) {
  if (status < 0) throw Failure(last_error());
  return status;
}

inline void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Failure(otherwise);
}

// Accepts only what hard links lead to, and whose values lie in this file. Anything else could make
// HDF5 open other files.
Handle open_own_dataset(const Handle& file, const std::string& path);

}  // namespace lockstep::io::hdf5
