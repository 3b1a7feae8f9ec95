#include "ops/base/deadline.h"

#include <utility>

#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep {

Deadline::Deadline(Timeout timeout)
    : timeout_(std::move(timeout)), patrols_(0.5, [this] { patrol(); }) {}

const char* Deadline::watch(const char* name) {
  const std::lock_guard lock(mutex_);
  since_ = now();
  return std::exchange(watched_, name);
}

void Deadline::patrol() {
  constexpr double kGraceSeconds = 5;  // A wait inside the call can give a better message.
  const std::lock_guard lock(mutex_);
  if (watched_ == nullptr || !timeout_.on_stuck ||
      now() - since_ < timeout_.seconds + kGraceSeconds)
    return;
  timeout_.on_stuck(fmt::format("{} did not return within {} on {}.",
                                std::exchange(watched_, nullptr), format_duration(timeout_.seconds),
                                host_name()));
}

}  // namespace lockstep
