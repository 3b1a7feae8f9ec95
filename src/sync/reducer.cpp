#include "src/sync/reducer.h"

#include <thread>

#include "ops/base/clock.h"
#include "ops/base/trace.h"

namespace lockstep {
namespace {

// Smaller buckets would cost more in messages than they gain by leaving early. NVLink needs tens of
// megabytes under way before their time outweighs that of the launches.
Index smallest_bucket(const Device& device) { return Index{1} << (device.is_host() ? 17 : 23); }

}  // namespace

Reducer::Reducer(const ProcessGroup& group, Backend backend, const ExchangePlan& plan,
                 Parameters& parameters, Device& device, Stream& compute,
                 std::function<bool()> other_progress)
    : plan_(plan),
      correction_(plan.exchanges() ? norm_correction(plan.compressed, plan.topology)
                                   : NormCorrection()),
      parameters_(parameters),
      device_(device),
      compute_(compute),
      separate_sum_(device, plan.turns() > 1 ? std::ssize(parameters.gradient()) : 0),
      sum_squares_(device, 2),
      communicator_(plan.connect(group, device, backend)),
      other_progress_(std::move(other_progress)) {
  if (plan.compressed.codec == Codec::kFp32 && plan.shards() == plan.ranks()) {
    const Floats registered = communicator_.register_buffer(std::ssize(parameters.gradient()));
    if (!registered.empty()) parameters.keep_gradient_in(registered);
  }
  // A CPU moves the exchange along between the tiles of its products, so that no thread spins.
  device.set_progress_callback([this] {
    while (progress()) {
    }
  });
}

bool Reducer::progress() {
  const bool other_moved = other_progress_ && other_progress_();
  return communicator_.progress() || other_moved;
}

void Reducer::begin_turn(int turn, Key step_key, GradientSquares* squares) {
  turn_ = turn;
  key_ = step_key;
  squares_ = squares;
  sent_end_ = 0;
  if (is_below_16_bits(plan_.compressed.codec))
    parameters_.clear_padding(compute_, parameters_.gradient());
  for (const Parameter* table : parameters_.tables())
    compute_.zero(slice(parameters_.gradient(), table->used_gradient()));
}

void Reducer::add(const Parameter& ready) {
  if (ready.role == Parameter::Role::kTable) {
    measure(ready.used_gradient(), &squares_->fp32);
    return send(plan_.for_tables(), ready.used_gradient());
  }
  const Index end = ready.range.end;
  if (end > parameters_.compressed().end) return;  // add_rest sends those that are not coded.
  const Range bucket{sent_end_, end / kBlock * kBlock};
  if (bucket.size() < smallest_bucket(device_)) return;
  measure(bucket, &squares_->compressed);
  send(plan_.compressed, bucket);
  sent_end_ = bucket.end;
}

void Reducer::add_rest() {
  const Range rest{sent_end_, parameters_.compressed().end};
  measure(rest, &squares_->compressed);
  measure({parameters_.compressed().end, parameters_.trained().end}, &squares_->fp32);
  send(plan_.compressed, rest);
  send(plan_.for_min_4bit(), parameters_.min_4bit());
  send(plan_.fp32, parameters_.fp32());
}

void Reducer::measure(Range bucket, double* squares) {
  const TraceSpan span(compute_, Activity::kCompute, "gradient norm");
  compute_.run(
      ops::ReduceSum{ops::Summand::kSquare, slice(parameters_.gradient(), bucket), squares});
}

void Reducer::send(const Method& method, Range bucket) {
  if (bucket.empty()) return;
  const Floats gradient = slice(parameters_.gradient(), bucket);
  if (before_send) before_send(bucket);
  if (!plan_.exchanges()) return;
  under_way_ = communicator_.allreduce(
      {method, gradient, slice(output(), bucket), key_, bucket.begin / kBlock, turn_}, compute_);
}

void Reducer::progress_until(Event& event) {
  // Only MPI through the host needs this. For NCCL nothing is left to do, and the wait polls it.
  constexpr double kLongest = 1;
  for (const double start = now(); !event.reached() && now() - start < kLongest;) {
    // NCCL's proxy thread, the loader and the saver may be waiting for this core.
    if (!progress()) std::this_thread::yield();
  }
  event.synchronize();
}

void Reducer::finish_turn() {
  if (under_way_) under_way_->wait();
  under_way_.reset();
}

SummedGradient Reducer::sum_with_norm(double compressed_squares) {
  double* squares = sum_squares_.span().data();
  compute_.zero(sum_squares_.span());
  compute_.run(
      ops::ReduceSum{ops::Summand::kSquare, slice(output(), parameters_.compressed()), squares});
  const auto add_uncompressed = [&](Range range) {
    compute_.run(ops::ReduceSum{ops::Summand::kSquare, slice(output(), range), squares + 1});
  };
  add_uncompressed({parameters_.compressed().end, parameters_.trained().end});
  for (const Parameter* table : parameters_.tables()) add_uncompressed(table->used_gradient());
  return {.values = output(),
          .norm = {0, squares, correction_.weight, correction_.noise * compressed_squares}};
}

Index Reducer::bytes_per_step(Codec codec) const {
  ExchangePlan plan = plan_;
  plan.compressed.codec = codec;
  return communicator_.bytes_to_send(plan.compressed, parameters_.compressed().size()) +
         communicator_.bytes_to_send(plan.for_min_4bit(), parameters_.min_4bit().size()) +
         communicator_.bytes_to_send(plan_.fp32, parameters_.fp32().size());
}

}  // namespace lockstep
