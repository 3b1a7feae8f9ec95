#include "collectives/outer/exchange.h"

#include <utility>

namespace lockstep::outer {

std::vector<Term> Gathered::terms() const {
  double total = 0;
  for (const Update& update : updates) total += static_cast<double>(update.samples);
  std::vector<Term> all;
  for (const Update& update : updates) {
    if (update.samples > 0)
      all.push_back(
          {update.worker, static_cast<float>(static_cast<double>(update.samples) / total)});
  }
  return all;
}

void Signals::set_cancelled(bool is_cancelled) {
  const std::lock_guard lock(mutex_);
  is_cancelled_ = is_cancelled;
  changed_.notify_all();
}

void Signals::sleep(double seconds) {
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                        [this] { return is_cancelled(); }))
    throw Cancelled();
}

void Signals::note(std::string text) {
  const std::lock_guard lock(mutex_);
  notes_.push_back(std::move(text));
}

std::vector<std::string> Signals::take_notes() {
  const std::lock_guard lock(mutex_);
  return std::exchange(notes_, {});
}

void Signals::set_pending(std::string text) {
  const std::lock_guard lock(mutex_);
  pending_ = std::move(text);
}

std::string Signals::pending() {
  const std::lock_guard lock(mutex_);
  return pending_;
}

}  // namespace lockstep::outer
