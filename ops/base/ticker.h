#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace lockstep {

// Calls `tick` on a thread of its own at an interval, for as long as it exists. `tick` must not
// throw.
class Ticker {
 public:
  Ticker(double seconds, std::function<void()> tick)
      : thread_([this, seconds, action = std::move(tick)] {
          std::unique_lock lock(mutex_);
          while (!closing_.wait_for(lock, std::chrono::duration<double>(seconds),
                                    [this] { return closed_; }))
            action();
        }) {}

  ~Ticker() {
    {
      const std::lock_guard lock(mutex_);
      closed_ = true;
    }
    closing_.notify_one();
    thread_.join();
  }
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

 private:
  std::mutex mutex_;
  std::condition_variable closing_;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace lockstep
