// Error handling and checks for the files that call the HDF5 library.
#pragma once

#include <hdf5.h>

#include "io/hdf5.h"

namespace lockstep::io {
struct ArrayLayout;
}

namespace lockstep::io::hdf5 {

// Returns the innermost message on HDF5's error stack, or the system's if the disk is at fault.
std::string last_error();

template <class Status>
Status checked(Status status) {
  if (status < 0) throw Failure(last_error());
  return status;
}

inline void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Failure(otherwise);
}

// Opens a data set only if hard links lead to it and its values are stored in this file. Anything
// else could make HDF5 open other files.
Handle open_own_dataset(const Handle& file, const std::string& path);

// Adds what the attributes of netCDF and others say. Refuses chunks that were never written.
void apply_conventions(const Handle& file, const Handle& dataset, ArrayLayout& layout);

}  // namespace lockstep::io::hdf5
