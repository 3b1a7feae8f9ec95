#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace lockstep {

// Tells a rank that is stuck from those that only wait for it, and from one that is busy with
// files. It sends nothing while all goes well.
class Heartbeat {
 public:
  Heartbeat(int rank, int ranks, double timeout);
  ~Heartbeat();

  // For a rank that waits: answers roll calls. True if another rank has said that it is busy.
  bool attend();

  // Any one thread may call this, while no other calls MPI except through this class.
  void say_busy();

  // The ranks that do not answer within a few seconds.
  std::vector<int> unresponsive_ranks();

 private:
  enum class Word { kBusy, kWhoIsThere, kHere };
  struct Channel;

  void send(Word word, int peer);
  void send_to_all(Word word);

  int rank_;
  std::unique_ptr<Channel> channel_;
  std::mutex mutex_;
  std::vector<bool> heard_;
};

}  // namespace lockstep
