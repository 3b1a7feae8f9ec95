#include "collectives/connect.h"

#include "collectives/shared_allreduce.h"
#include "collectives/transports/mpi.h"
#include "collectives/transports/nccl.h"
#include "collectives/transports/shared_window.h"
#include "collectives/transports/staged.h"

namespace lockstep {
namespace {

// A GPU needs more work in each launch than a core does.
constexpr Pipeline kGpuPipeline{Index{1} << 22, 4};

}  // namespace

Connection connect(const World& world, Device& device, Stream& stream, Algorithm algorithm,
                   Backend backend) {
  const bool nccl = backend == Backend::kNccl && world.size() > 1;
  if (algorithm == Algorithm::kNative && world.size() > 1) {
    if (nccl) return {make_nccl_allreduce(world, device, stream), "NCCL"};
    return {make_mpi_allreduce(world.group()), "MPI"};
  }
  const auto over = [&](std::unique_ptr<Transport> transport, const char* name) {
    return Connection{
        std::make_unique<Executor>(world.group(), device, stream, std::move(transport),
                                   device.is_host() ? Pipeline() : kGpuPipeline),
        name};
  };
  if (nccl) return over(make_nccl_transport(world, device, stream), "NCCL");
  if (device.is_host() || world.size() == 1) {
    Connection connection = over(make_mpi_transport(world.group()), "MPI");
    const bool may_share = algorithm == Algorithm::kAuto || algorithm == Algorithm::kDirect;
    if (may_share && backend == Backend::kAuto && world.size() > 1 &&
        world.topology().nodes() == 1) {
      const Allreduce* plain = connection.allreduce.get();
      connection.allreduce = make_shared_allreduce(
          world.group(), stream, [&world](Index bytes) { return make_shared_window(world, bytes); },
          std::move(connection.allreduce));
      if (connection.allreduce.get() != plain) connection.transport = "shared memory";
    }
    return connection;
  }
  return over(make_staged_transport(make_mpi_transport(world.group()), device, stream),
              "MPI through pinned host memory");
}

}  // namespace lockstep
