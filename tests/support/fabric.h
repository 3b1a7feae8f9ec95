#pragma once

#include <deque>
#include <map>
#include <random>
#include <tuple>

#include "collectives/transport.h"
#include "tests/support/backends.h"

namespace lockstep::test {

// Connects ranks that take turns on one thread. Bytes move as late as the Transport contract
// allows, and after a random delay, so that touching memory too early spoils the result.
class Fabric {
 public:
  explicit Fabric(const Bench& bench) : bench_(bench) {}
  std::unique_ptr<Transport> transport(int rank) { return std::make_unique<Port>(*this, rank); }
  bool idle() const { return open_ == 0; }

 private:
  struct Posted {
    Bytes bytes;
    int* pending;
  };
  struct Channel {
    std::deque<Posted> sends;
    std::deque<Posted> receives;
  };

  class Port : public Transport {
   public:
    Port(Fabric& fabric, int rank) : fabric_(fabric), rank_(rank) {}

    void post(int lane, std::span<const Message> sends,
              std::span<const Message> receives) override {
      int& pending = pending_[lane] = static_cast<int>(sends.size() + receives.size());
      fabric_.open_ += pending;
      for (const auto& [peer, bytes] : sends) {
        fabric_.channels_[{rank_, peer, lane}].sends.push_back({bytes, &pending});
      }
      for (const auto& [peer, bytes] : receives) {
        fabric_.channels_[{peer, rank_, lane}].receives.push_back({bytes, &pending});
      }
    }

    bool complete(int lane) override {
      fabric_.deliver_some();
      return pending_[lane] == 0;
    }

   private:
    Fabric& fabric_;
    int rank_;
    std::map<int, int> pending_;
  };

  void deliver_some() {
    for (auto& [ends, channel] : channels_) {
      if (channel.sends.empty() || channel.receives.empty() || chance_() % 4 != 0) continue;
      const Posted from = channel.sends.front();
      const Posted to = channel.receives.front();
      ASSERT_EQ(from.bytes.size(), to.bytes.size());
      bench_.run(ops::Copy{from.bytes, to.bytes});
      channel.sends.pop_front();
      channel.receives.pop_front();
      --*from.pending;
      --*to.pending;
      open_ -= 2;
    }
  }

  const Bench& bench_;
  std::map<std::tuple<int, int, int>, Channel> channels_;
  std::minstd_rand chance_;
  int open_ = 0;
};

}  // namespace lockstep::test
