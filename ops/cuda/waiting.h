#pragma once

#include <map>

#include "ops/base/deadline.h"
#include "ops/base/watchdog.h"
#include "ops/cuda/kernels.h"
#include "ops/device.h"

// How the host waits for a GPU.
namespace lockstep::ops::cuda {

inline bool is_done(cudaError_t status) {
  if (status != cudaErrorNotReady) check(status, "work on the GPU");
  return status == cudaSuccess;
}

// CUDA's own waits never return if a collective has failed, so all waits poll.
struct Waiter {
  template <class Done>
  void until(const Done& done) const {
    for (Watchdog watchdog(timeout); !done();) {
      for (const auto& [owner, check] : checks) check();
      watchdog.idle([] { return "the GPU"; });
    }
  }

  Timeout timeout;
  std::map<const void*, std::function<void()>> checks;
  mutable Deadline deadline{timeout};  // For calls that cannot be polled.
};

class CudaEvent : public Event {
 public:
  CudaEvent(const Waiter& waiter, unsigned flags) : waiter_(waiter) {
    check(cudaEventCreateWithFlags(&event_, flags), "cudaEventCreateWithFlags");
  }
  ~CudaEvent() override { cudaEventDestroy(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  static cudaEvent_t of(Event& event) { return static_cast<CudaEvent&>(event).event_; }
  bool reached() override { return is_done(cudaEventQuery(event_)); }
  void synchronize() override {
    waiter_.until([this] { return reached(); });
  }

  double seconds_since(Event& earlier) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, of(earlier), event_), "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

 private:
  const Waiter& waiter_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace lockstep::ops::cuda
