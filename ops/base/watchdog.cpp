#include "ops/base/watchdog.h"

#include <thread>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep {

// Spin while an answer may be microseconds away. Then give the core to whoever has work: first by
// yielding, and by sleeping once the wait is long enough for a late wake-up not to matter.
bool Watchdog::rest() {
  constexpr long kSpins = 16;
  constexpr double kYieldSeconds = 0.005;
  if (++polls_ < kSpins) return true;
  if (polls_ == kSpins) idle_since_ = excused_ = now();
  const double waited = now() - idle_since_;
  if (waited < kYieldSeconds) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(waited < 1 ? 20 : 1000));
    if (timeout_.extends && timeout_.extends(waited)) excused_ = now();
  }
  return now() - excused_ < timeout_.seconds;
}

void Watchdog::give_up(const std::string& awaited) const {
  throw TimedOut(
      fmt::format("gave up after waiting {} for {}.", format_duration(timeout_.seconds), awaited));
}

}  // namespace lockstep
