#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "collectives/outer/layout.h"
#include "collectives/process_group.h"
#include "ops/base/error.h"

// How updates get from each worker to all: between the ranks of a job, or through a store.
namespace lockstep::outer {

// How far a worker has moved in a round.
struct Update {
  int worker = 0;
  Index samples = 0;             // With none, it has no bytes.
  bool is_last = false;          // The worker will take no more steps.
  bool has_diverged = false;     // Then it has no bytes either.
  std::vector<std::byte> bytes;  // As Layout has them.
};

struct Gathered {
  std::vector<Update> updates;  // Those that count, in the order of their workers.
  std::vector<std::byte> mean;  // If it is not empty, other workers' updates come without bytes.

  // A term for each update that has samples, weighted by them, and as yet without its bytes.
  std::vector<Term> terms() const;
};

// Every worker of the round meets this same error, so they can end in order.
class RoundError : public Error {
 public:
  using Error::Error;
};

class Diverged : public RoundError {
 public:
  explicit Diverged(const std::string& whose)
      : RoundError(ExitStatus::kFailed,
                   fmt::format("training diverged: the weights of {} are not finite.", whose)) {}
};

class Cancelled : public Error {
 public:
  Cancelled() : Error(ExitStatus::kStopped, "the round was cancelled.") {}
};

// What the thread of a round and the thread that trains tell each other.
class Signals {
 public:
  void set_cancelled(bool is_cancelled);
  bool is_cancelled() const { return is_cancelled_; }
  void sleep(double seconds);  // Throws Cancelled.

  void note(std::string text);  // For the user.
  std::vector<std::string> take_notes();
  void set_pending(std::string text);  // What a round waits for, as a clause.
  std::string pending();

  std::atomic<bool> is_awaited = false;  // Until it is, there is no reason to give a round up.
  std::atomic<Index> progress = 0;       // It grows while messages arrive.
  std::atomic<Index> bytes_sent = 0;
  std::atomic<Index> bytes_received = 0;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> is_cancelled_ = false;
  std::vector<std::string> notes_;
  std::string pending_;
};

class Exchange {
 public:
  virtual ~Exchange() = default;

  // Blocks until it has the round's updates. `base` is the digest of the shared weights that they
  // must have begun from.
  virtual Gathered gather(Index round, const std::string& base, std::vector<Update> own) = 0;
  // If the others have gone on without this process, the round up to which it is to follow them.
  virtual Index round_to_reach(Index done) { return done; }
  // The run has ended with these shared weights.
  virtual void conclude(Index /*round*/, const std::string& /*digest*/) {}
};

// Moves all of these messages, and blocks meanwhile. All ranks get the same number of calls. The
// messages between two ranks match in their order.
using Swap = std::function<void(std::span<const Message> sends, std::span<const Message> receives)>;

// Over the group's own network. All its ranks call this together.
Swap make_swap(const ProcessGroup& group, Signals& signals);

// Worker w lives on rank w % ranks. The layout and the signals must outlive it.
std::unique_ptr<Exchange> make_group_exchange(const Layout& layout, Signals& signals, int rank,
                                              int ranks, Swap swap);
// What rank 0 of such a group sends in a round, about.
Index group_bytes_per_round(const Layout& layout, int ranks);

}  // namespace lockstep::outer
