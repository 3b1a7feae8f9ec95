#pragma once

#include <mutex>

#include "ops/base/ticker.h"

namespace lockstep {

// Guards calls into libraries that may block for ever and cannot be interrupted. If one outlasts
// the time-out, a sleeping thread says so and ends the process, and the launcher ends the job.
class Deadline {
 public:
  explicit Deadline(double timeout);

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

  double timeout_;
  std::mutex mutex_;

  const char* watched_ = nullptr;
  double since_ = 0;
  Ticker patrols_;
};

}  // namespace lockstep
