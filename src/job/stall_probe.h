#pragma once

#include <deque>
#include <mutex>

#include "collectives/process_group.h"
#include "ops/base/ticker.h"

namespace lockstep {

// Tells a rank that is stuck from those that only wait for it, and from one that is busy with
// files. It sends nothing while all goes well.
class StallProbe {
 public:
  // All ranks of the job call these two together. Before and after, the probe does nothing.
  void connect(const ProcessGroup& job);
  void disconnect(const Timeout& timeout);

  // A waiting rank calls this to answer pings. True if another rank has said that it is busy.
  bool poll();

  // Between these calls, which may nest, a thread tells all ranks now and then that this one is
  // busy. The caller may meanwhile use only the network's point-to-point calls.
  void enter_busy(double interval);
  void leave_busy();

  // Pings all ranks, and returns those that do not answer within a few seconds.
  std::vector<int> unresponsive_ranks();

 private:
  enum class Signal : char { kBusy, kPing, kPong, kGoodbye };

  struct Peer {
    Signal received = Signal::kPong;
    std::optional<Network::Request> receiving;  // Empty for this rank, and after a goodbye.
    bool has_answered = false;
  };

  void listen_to(int peer);
  void send(Signal signal, int peer);
  void send_to_all(Signal signal);
  void progress();
  void tick();

  Network* network_ = nullptr;
  int rank_ = 0;
  int tag_ = 0;
  std::mutex mutex_;  // For all below.
  std::vector<Peer> peers_;
  std::deque<std::pair<Signal, Network::Request>> sending_;
  bool is_leaving_ = false;
  bool heard_busy_ = false;
  double polled_at_ = 0;
  int busy_depth_ = 0;
  double busy_interval_ = 0;
  double busy_seconds_ = 0;    // Since it was last not busy.
  double silent_seconds_ = 0;  // Spent busy since it last said so.
  std::optional<Ticker> ticker_;
};

}  // namespace lockstep
