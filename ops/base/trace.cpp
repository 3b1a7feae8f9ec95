#include "ops/base/trace.h"

#include <algorithm>
#include <utility>

#include "ops/base/clock.h"

namespace lockstep {

Trace::Trace(Device& device) : device_(device), idle_stream_(device.make_stream()) {
  device.trace = this;
}

std::unique_ptr<Event> Trace::mark(Stream& stream) {
  if (spare_events_.empty()) spare_events_.push_back(device_.make_timed_event());
  std::unique_ptr<Event> event = std::move(spare_events_.back());
  spare_events_.pop_back();
  stream.record(*event);
  return event;
}

void Trace::open(Stream* stream, Activity activity, std::string_view name,
                 std::string_view suffix) {
  constexpr double kAnchorSeconds = 5;  // A GPU gives times as floats, which lose digits.
  if (device_.is_host()) stream = nullptr;
  name_.assign(name).append(suffix);
  const auto [entry, is_new] = total_of_name_.try_emplace(name_, totals_.size());
  if (is_new) totals_.push_back({name_, activity});
  const auto track = static_cast<int>(std::ranges::find(tracks_, stream) - tracks_.begin());
  if (track == std::ssize(tracks_)) tracks_.push_back(stream);
  const size_t depth = std::ranges::count(open_, stream, &Pending::stream);
  device_.begin_label(name_.c_str());
  Pending& pending = open_.emplace_back(Pending{{entry->second, track, now()}, depth, stream});
  if (stream == nullptr) return;
  if (!anchor_ || now() - anchor_->time > kAnchorSeconds) {
    anchor_ = std::make_shared<Anchor>(Anchor{mark(*idle_stream_)});
    anchor_->event->synchronize();
    anchor_->time = now();
  }
  pending.anchor = anchor_;
  pending.first = mark(*stream);
}

void Trace::close() {
  Pending pending = std::move(open_.back());
  open_.pop_back();
  device_.end_label();
  if (pending.stream != nullptr) {
    pending.last = mark(*pending.stream);
    closed_.push_back(std::move(pending));
    return;
  }
  pending.span.seconds = now() - pending.span.begin;
  account(pending.span, pending.depth);
  if (open_.empty()) read_reached();
}

void Trace::read_reached() {
  for (; !closed_.empty() && closed_.front().last->reached(); closed_.pop_front()) {
    Pending& pending = closed_.front();
    pending.span.begin =
        pending.anchor->time + pending.first->seconds_since(*pending.anchor->event);
    pending.span.seconds = pending.last->seconds_since(*pending.first);
    account(pending.span, pending.depth);
    spare_events_.push_back(std::move(pending.first));
    spare_events_.push_back(std::move(pending.last));
  }
}

void Trace::settle() {
  for (const Pending& pending : closed_) pending.last->synchronize();
  read_reached();
}

// A span comes here after those inside it.
void Trace::account(const Span& span, size_t depth) {
  const double own = span.seconds - std::exchange(seconds_inside_[{span.track, depth + 1}], 0);
  seconds_inside_[{span.track, depth}] += span.seconds;
  Total& total = totals_[span.total];
  total.least = total.count++ == 0 ? own : std::min(total.least, own);
  total.most = std::max(total.most, own);
  total.seconds += own;
  if (spans_.size() < kMostSpans) spans_.push_back(span);
}

}  // namespace lockstep
