#pragma once

#include <mutex>

#include "collectives/transports/mpi.h"

namespace lockstep {

// Tells a rank that is stuck from those that only wait for it, and from one that is busy with
// files. It sends nothing while all goes well.
class StallProbe {
 public:
  explicit StallProbe(MPI_Comm communicator);  // Which nothing else may use.

  // A waiting rank calls this to answer pings. True if another rank has said that it is busy.
  bool poll();

  // Any one thread may call this, while no other calls MPI except through this class.
  void say_busy();

  // Pings all ranks, and returns those that do not answer within a few seconds.
  std::vector<int> unresponsive_ranks();

 private:
  enum class Signal { kBusy, kPing, kPong };

  void send(Signal signal, int peer);
  void send_to_all(Signal signal);

  MPI_Comm communicator_;
  int rank_ = 0;
  std::mutex mutex_;
  std::vector<bool> heard_;
};

}  // namespace lockstep
