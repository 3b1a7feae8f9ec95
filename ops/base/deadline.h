#pragma once

#include <mutex>

#include "ops/base/ticker.h"
#include "ops/base/watchdog.h"

namespace lockstep {

// Guards calls into libraries that may block for ever and cannot be interrupted. If one outlasts
// the time-out, a watching thread calls Timeout::on_stuck.
class Deadline {
 public:
  explicit Deadline(Timeout timeout);

  // `name` must outlive the call.
  template <class Call>
  auto guard(const char* name, const Call& call) {
    const Watch watch(*this, name);
    return call();
  }

 private:
  struct Watch {
    Watch(Deadline& owner, const char* name) : deadline(owner), outer(owner.watch(name)) {}
    ~Watch() { deadline.watch(outer); }
    Deadline& deadline;
    const char* outer;
  };

  const char* watch(const char* name);  // Returns what it watched before.
  void patrol();

  Timeout timeout_;
  std::mutex mutex_;
  const char* watched_ = nullptr;
  int patrols_seen_ =
      0;  // Not seconds, so that time for which the process was suspended is left out.
  Ticker patrols_;
};

}  // namespace lockstep
