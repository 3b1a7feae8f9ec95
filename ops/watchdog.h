#pragma once

#include <string>

#include "ops/clock.h"

namespace lockstep {

// Paces a loop that polls, and ends it when nothing has moved for too long.
class Watchdog {
 public:
  explicit Watchdog(double timeout) : timeout_(timeout) {}

  void moved() { polls_ = 0; }

  // Call after a poll that found nothing. `awaited` says what for, if it comes to an error.
  template <class Describe>
  void idle(const Describe& awaited) {
    if (!rest()) give_up(awaited());
  }

 private:
  bool rest();
  [[noreturn]] void give_up(const std::string& awaited) const;

  double timeout_;
  double idle_since_ = 0;
  long polls_ = 0;
};

}  // namespace lockstep
