#include "ops/base/deadline.h"

#include <utility>

#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep {

constexpr double kPatrolSeconds = 0.5;

Deadline::Deadline(Timeout timeout)
    : timeout_(std::move(timeout)), patrols_(kPatrolSeconds, [this] { patrol(); }) {}

const char* Deadline::watch(const char* name) {
  const std::lock_guard lock(mutex_);
  patrols_seen_ = 0;
  return std::exchange(watched_, name);
}

void Deadline::patrol() {
  constexpr double kGraceSeconds = 5;  // A wait inside the call can give a better message.
  const std::lock_guard lock(mutex_);
  if (watched_ == nullptr || !timeout_.on_stuck ||
      patrols_seen_++ * kPatrolSeconds < timeout_.seconds + kGraceSeconds)
    return;
  timeout_.on_stuck(fmt::format("{} did not return within {} on {}.",
                                std::exchange(watched_, nullptr), format_duration(timeout_.seconds),
                                host_name()));
}

}  // namespace lockstep
