#pragma once

#include <mpi.h>

#include <array>
#include <span>

#include "ops/base.h"
#include "ops/error.h"
#include "ops/watchdog.h"

// For the files that wrap MPI.
namespace lockstep::mpi {

// MPI counts in int, so longer arrays go in pieces.
constexpr Index kLargestCount = Index{1} << 28;

template <class T, class Call>
void for_each_piece(std::span<T> values, const Call& call) {
  for (Index begin = 0; begin < std::ssize(values); begin += kLargestCount) {
    call(&values[begin], static_cast<int>(std::min(kLargestCount, std::ssize(values) - begin)));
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

inline void wait(std::span<MPI_Request> requests, double timeout, const char* awaited) {
  for (Watchdog watchdog(timeout); !all_complete(requests);) watchdog.idle([&] { return awaited; });
}

// A communicator of its own keeps one user's messages from matching another's. Only the members
// take part in making it, and MPI_Finalize frees it.
inline MPI_Comm communicator_of(std::span<const int> members) {
  MPI_Group everyone = MPI_GROUP_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm communicator = MPI_COMM_NULL;
  check(MPI_Comm_group(MPI_COMM_WORLD, &everyone), "MPI_Comm_group");
  check(MPI_Group_incl(everyone, static_cast<int>(members.size()), members.data(), &group),
        "MPI_Group_incl");
  check(MPI_Comm_create_group(MPI_COMM_WORLD, group, 0, &communicator), "MPI_Comm_create_group");
  check(MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  MPI_Group_free(&group);
  MPI_Group_free(&everyone);
  return communicator;
}

}  // namespace lockstep::mpi
