#pragma once

#include <deque>
#include <exception>
#include <map>
#include <vector>

#include "ops/device.h"

namespace lockstep {

enum class Activity { kCompute, kCodec, kWaiting, kData, kCheckpoint, kOther };

// Times spans of one rank's work. Work on a GPU is timed by events, and read once they are reached.
class Trace {
 public:
  // All spans of one name.
  struct Total {
    std::string name;
    Activity activity;
    Index count = 0;
    double seconds = 0;  // These leave out the spans inside a span.
    double least = 0;
    double most = 0;
  };

  struct Span {
    int total;
    int track;     // 0 is the host; the streams of a GPU follow.
    double begin;  // As now() counts.
    double seconds;
  };

  static constexpr size_t kMostSpans = size_t{1} << 18;  // Later ones count only in the totals.

  // Traces the streams that the device makes from now on.
  explicit Trace(Device& device);

  bool times_ops = false;  // Each op gets a span of its own, named "op: " and what it is.

  // Spans nest. `stream` is null for work on the host.
  void open(Stream* stream, Activity activity, std::string_view name, std::string_view suffix);
  void close();

  // Waits for the spans that are still on the device.
  void settle();
  const std::vector<Total>& totals() const { return totals_; }
  const std::vector<Span>& spans() const { return spans_; }

 private:
  // Ties the GPU's clock to the host's.
  struct Anchor {
    std::unique_ptr<Event> event;
    double time;
  };

  struct Pending {
    Span span;
    size_t depth;
    Stream* stream;
    std::shared_ptr<Anchor> anchor;
    std::unique_ptr<Event> first;
    std::unique_ptr<Event> last;
  };

  std::unique_ptr<Event> mark(Stream& stream);
  void read_reached();
  void account(const Span& span, size_t depth);

  Device& device_;
  std::unique_ptr<Stream> idle_stream_;
  std::shared_ptr<Anchor> anchor_;
  std::vector<std::unique_ptr<Event>> spare_events_;
  std::vector<const Stream*> tracks_{nullptr};
  std::vector<Pending> open_;
  std::deque<Pending> closed_;
  std::map<std::pair<int, size_t>, double> seconds_inside_;  // By track and depth.
  std::string name_;
  std::map<std::string, int> total_of_name_;
  std::vector<Total> totals_;
  std::vector<Span> spans_;
};

// Traces a scope, if its stream or device is traced.
class TraceSpan {
 public:
  TraceSpan(Stream& stream, Activity activity, std::string_view name, std::string_view suffix = {})
      : trace_(stream.trace) {
    // A wait is the host's, whichever stream it is for.
    if (trace_ != nullptr)
      trace_->open(activity == Activity::kWaiting ? nullptr : &stream, activity, name, suffix);
  }
  TraceSpan(Stream& stream, const Op& op)
      : trace_(stream.trace != nullptr && stream.trace->times_ops ? stream.trace : nullptr) {
    if (trace_ != nullptr) trace_->open(&stream, Activity::kCompute, "op: ", name_of(op));
  }
  TraceSpan(Trace* trace, Activity activity, std::string_view name) : trace_(trace) {
    if (trace_ != nullptr) trace_->open(nullptr, activity, name, {});
  }
  ~TraceSpan() {
    if (trace_ != nullptr && std::uncaught_exceptions() == 0) trace_->close();
  }
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;

 private:
  Trace* trace_;
};

}  // namespace lockstep
