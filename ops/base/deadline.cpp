#include "ops/base/deadline.h"

#include <utility>

#include "ops/base/clock.h"
#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep {

Deadline::Deadline(double timeout) : timeout_(timeout), patrols_(0.5, [this] { patrol(); }) {}

const char* Deadline::watch(const char* name) {
  const std::lock_guard lock(mutex_);
  since_ = now();
  return std::exchange(watched_, name);
}

void Deadline::patrol() {
  constexpr double kGraceSeconds = 5;  // A wait inside the call can give a better message.
  const std::lock_guard lock(mutex_);
  if (watched_ == nullptr || now() - since_ < timeout_ + kGraceSeconds) return;
  fmt::print(stderr,
             "lockstep: error: {} did not return within {} on {}. If that is only slow, raise "
             "--timeout.\n",
             watched_, format_duration(timeout_), host_name());
  std::_Exit(static_cast<int>(ExitStatus::kFailed));
}

}  // namespace lockstep
