// Takes the place of nccl.cpp in a build without NCCL.
#include "collectives/transports/nccl.h"

namespace lockstep {

std::string nccl_obstacle() { return "this build has no NCCL."; }

std::unique_ptr<Transport> make_nccl_transport(const ProcessGroup& /*group*/, Device& /*device*/,
                                               Stream& /*stream*/) {
  fail("{}", nccl_obstacle());
}

std::unique_ptr<Allreduce> make_nccl_allreduce(const ProcessGroup& /*group*/, Device& /*device*/,
                                               Stream& /*stream*/) {
  fail("{}", nccl_obstacle());
}

}  // namespace lockstep
