#include "ops/deadline.h"

#include "ops/clock.h"
#include "ops/error.h"
#include "ops/machine.h"
#include "ops/text.h"

namespace lockstep {

Deadline::Deadline(double timeout) : timeout_(timeout), thread_([this] { patrol(); }) {}

Deadline::~Deadline() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  closing_.notify_one();
  thread_.join();
}

void Deadline::watch(const char* name) {
  const std::lock_guard lock(mutex_);
  watched_ = name;
  since_ = now();
}

void Deadline::patrol() {
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, std::chrono::milliseconds(500), [this] { return closed_; })) {
    if (watched_ == nullptr || now() - since_ < timeout_) continue;
    fmt::print(stderr,
               "lockstep: error: {} did not return within {} on {}. If that is only slow, raise "
               "--timeout.\n",
               watched_, format_duration(timeout_), host_name());
    std::_Exit(static_cast<int>(ExitStatus::kFailed));
  }
}

}  // namespace lockstep
