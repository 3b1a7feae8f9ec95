#include "collectives/connect.h"

#include <numeric>

#include "collectives/transports/mpi.h"

namespace lockstep {

Connection connect(const World& world, Device& device, Stream& stream, Algorithm algorithm) {
  std::vector<int> everyone(world.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  if (algorithm == Algorithm::kNative && world.size() > 1) {
    return {make_mpi_allreduce(everyone, world.group().timeout), "MPI"};
  }
  return {std::make_unique<Executor>(world.group(), device, stream, make_mpi_transport(everyone)),
          "MPI"};
}

}  // namespace lockstep
