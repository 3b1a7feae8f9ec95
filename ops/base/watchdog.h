#pragma once

#include <functional>
#include <string>

#include "ops/base/clock.h"
#include "ops/base/error.h"

namespace lockstep {

struct Timeout {
  double seconds = 0;
  // Called during a long wait. True starts the time anew. May be empty.
  std::function<bool()> extends;
};

class TimedOut : public Error {
 public:
  explicit TimedOut(const std::string& message) : Error(ExitStatus::kFailed, message) {}
};

// Paces a loop that polls, and ends it when nothing has moved for too long.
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
  double idle_since_ = 0;
  double excused_ = 0;
  long polls_ = 0;
};

}  // namespace lockstep
