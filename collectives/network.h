#pragma once

#include <memory>

#include "collectives/allreduce.h"

namespace lockstep {

class ProcessGroup;

// Point-to-point messages of host memory, from which ProcessGroup builds everything else. MPI is
// one network. A program with its own way to reach its peers implements the first five functions.
class Network {
 public:
  using Request = std::uint64_t;

  virtual ~Network() = default;

  virtual std::string name() const = 0;
  // A text that is the same for exactly those ranks that share their cores and memory.
  virtual std::string machine() const = 0;
  // Any thread may call these three. None blocks. Messages between two ranks with the same tag
  // match in the order posted.
  virtual Request send(int peer, int tag, ConstBytes bytes) = 0;
  virtual Request receive(int peer, int tag, Bytes bytes) = 0;
  // Moves all messages along. It is not asked about a request again once it has returned true.
  virtual bool test(Request request) = 0;

  // The largest message that goes to another node without waiting for an answer. 0: any does.
  virtual Index eager_limit() const { return 0; }
  // The network's own allreduce of fp32 in host memory, or null. All ranks of the group call it.
  virtual std::unique_ptr<Allreduce> make_allreduce(const ProcessGroup& /*group*/) { return {}; }
  // A part of zeroed memory for each rank, all of which every rank can see, or nothing. All ranks
  // of the group call it, and they are on one machine.
  virtual std::vector<Bytes> share_memory(const ProcessGroup& /*group*/, Index /*bytes_each*/) {
    return {};
  }
};

}  // namespace lockstep
