#include "ops/base/watchdog.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep {

// Spin while an answer may be microseconds away. Then give the core to whoever has work: first by
// yielding, and by sleeping once the wait is long enough for a late wake-up not to matter.
bool Watchdog::rest() {
  constexpr long kSpins = 16;
  constexpr double kYieldSeconds = 0.005;
  constexpr double kLongestPoll = 0.25;  // After a longer gap, the process was not running.
  if (++polls_ < kSpins) return true;
  const double time = now();
  const double gap = time - std::exchange(polled_at_, time);
  waited_ += std::min(gap, kLongestPoll);
  if (polls_ == kSpins) waited_ = excused_ = 0;
  if (waited_ < kYieldSeconds) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(waited_ < 1 ? 20 : 1000));
    if (timeout_.extends && timeout_.extends(waited_)) excused_ = waited_;
  }
  return waited_ - excused_ < timeout_.seconds;
}

void Watchdog::give_up(const std::string& awaited) const {
  throw TimedOut(
      fmt::format("gave up after waiting {} for {}.", format_duration(timeout_.seconds), awaited));
}

}  // namespace lockstep
