#pragma once

#include <functional>
#include <string>

#include "ops/base/clock.h"
#include "ops/base/error.h"

namespace lockstep {

// How long a wait may go on without progress.
struct Timeout {
  double seconds = 0;
  // Called during a long wait with its length so far, if it is set. Returning true restarts the
  // clock, and throwing ends the wait.
  std::function<bool(double seconds)> extends;
  // Called on another thread, if it is set, when a call that cannot be interrupted has timed out.
  // No exception can reach that call, so only the program can decide what to do.
  std::function<void(const std::string& message)> on_stuck;
};

class TimedOut : public Error {
 public:
  explicit TimedOut(const std::string& message) : Error(ExitStatus::kFailed, message) {}
};

// Paces a loop that polls, and ends it when nothing has moved for too long. Time for which the
// process was suspended does not count.
class Watchdog {
 public:
  explicit Watchdog(const Timeout& timeout) : timeout_(timeout) {}

  void moved() { polls_ = 0; }

  // Call after a poll that found nothing. `awaited` says what for, if it comes to an error.
  template <class Describe>
  void idle(const Describe& awaited) {
    if (!rest()) give_up(awaited());
  }

 private:
  bool rest();
  [[noreturn]] void give_up(const std::string& awaited) const;

  const Timeout& timeout_;
  double polled_at_ = 0;
  double waited_ = 0;
  double excused_ = 0;  // The part of `waited_` that does not count against the time-out.
  long polls_ = 0;
};

}  // namespace lockstep
