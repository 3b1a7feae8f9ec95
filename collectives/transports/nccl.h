#pragma once

#include "collectives/process_group.h"

namespace lockstep {

class NcclError : public Error {
 public:
  using Error::Error;
};

// Empty if NCCL can be loaded, and else the reason why not.
std::string nccl_obstacle();

// Every rank calls these, with a CUDA device of its own.
std::unique_ptr<Transport> make_nccl_transport(const ProcessGroup& group, Device& device,
                                               Stream& stream);
std::unique_ptr<Allreduce> make_nccl_allreduce(const ProcessGroup& group, Device& device,
                                               Stream& stream);

}  // namespace lockstep
