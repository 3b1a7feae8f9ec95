#pragma once

#include <mpi.h>

#include <array>
#include <span>

#include "ops/base/error.h"
#include "ops/base/types.h"
#include "ops/base/watchdog.h"

// For the files that wrap MPI.
namespace lockstep::mpi {

// MPI counts in int, so longer arrays go in pieces.
constexpr Index kLargestCount = Index{1} << 28;

template <class T, class Call>
void for_each_piece(std::span<T> values, const Call& call, Index piece = kLargestCount) {
  for (Index begin = 0; begin < std::ssize(values); begin += piece) {
    call(&values[begin], static_cast<int>(std::min(piece, std::ssize(values) - begin)));
  }
}

inline void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("{} failed: {}", call, text.data());
}

inline bool all_complete(std::span<MPI_Request> requests) {
  int done = 0;
  check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        "MPI_Testall");
  return done != 0;
}

inline void wait(std::span<MPI_Request> requests, const Timeout& timeout, const char* awaited) {
  for (Watchdog watchdog(timeout); !all_complete(requests);) watchdog.idle([&] { return awaited; });
}

// A communicator of its own keeps one user's messages from matching another's. MPI_Finalize frees
// it.
inline MPI_Comm new_communicator(const Timeout& timeout) {
  MPI_Comm communicator = MPI_COMM_NULL;
  std::array<MPI_Request, 1> request{};
  check(MPI_Comm_idup(MPI_COMM_WORLD, &communicator, request.data()), "MPI_Comm_idup");
  wait(request, timeout, "the other ranks");
  return communicator;
}

}  // namespace lockstep::mpi
