#include "collectives/transports/shared_window.h"

#include <sys/statvfs.h>

#include <cstring>

#include "collectives/transports/mpi_calls.h"
#include "ops/base/deadline.h"

namespace lockstep {
namespace {

// Asked beforehand, since MPI leaves the other ranks waiting if the first finds no room.
bool has_room(Index bytes) {
  struct statvfs room {};
  return statvfs("/dev/shm", &room) == 0 &&
         static_cast<Index>(room.f_bavail * room.f_frsize) > 2 * bytes;
}

}  // namespace

std::vector<Bytes> make_shared_window(const World& world, Index bytes_each) {
  constexpr Index kPage = 4096;
  bool fits = has_room(world.size() * bytes_each);
  world.broadcast(fits);
  if (!fits) return {};
  MPI_Win window = MPI_WIN_NULL;
  void* base = nullptr;
  mpi::check(Deadline(world.group().timeout.seconds)
                 .guard("MPI_Win_allocate_shared",
                        [&] {
                          return MPI_Win_allocate_shared(round_up(bytes_each, kPage) + kPage, 1,
                                                         MPI_INFO_NULL, MPI_COMM_WORLD, &base,
                                                         &window);
                        }),
             "MPI_Win_allocate_shared");
  std::vector<Bytes> parts;
  for (int rank = 0; rank < world.size(); ++rank) {
    MPI_Aint size = 0;
    int unit = 0;
    mpi::check(MPI_Win_shared_query(window, rank, &size, &unit, &base), "MPI_Win_shared_query");
    auto room = static_cast<size_t>(size);
    parts.emplace_back(static_cast<std::byte*>(std::align(kPage, bytes_each, base, room)),
                       bytes_each);
  }
  std::memset(parts[world.rank()].data(), 0, bytes_each);  // Also puts the pages near this rank.
  world.barrier();
  return parts;
}

}  // namespace lockstep
