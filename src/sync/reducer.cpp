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

Reducer::Reducer(const World& world, Backend backend, Replica& replica, const ExchangePlan& plan,
                 Voter* voter)
    : plan_(plan),
      correction_(plan.exchanges() ? norm_correction(plan.coded, plan.topology) : NormCorrection()),
      parameters_(replica.model.parameters()),
      device_(replica.device),
      voter_(voter),
      compute_(*replica.stream),
      stream_(replica.device.make_stream(Priority::kHigh)),
      bucket_ready_(replica.device.make_event()),
      summed_(replica.device.make_event()),
      separate_sum_(replica.device, plan.turns() > 1 ? std::ssize(parameters_.gradient()) : 0),
      sum_squares_(replica.device, 2),
      connection_(connect(world, replica.device, *stream_, plan.coded.algorithm, backend)) {
  if (plan.coded.codec == Codec::kFp32 && plan.shards() == plan.ranks()) {
    const Floats registered =
        connection_.allreduce->register_buffer(std::ssize(parameters_.gradient()));
    if (!registered.empty()) replica.model.parameters().keep_gradient_in(registered);
  }
  device_.set_progress_callback([this] {
    while (connection_.allreduce->progress()) {
    }
  });
}

Reducer::~Reducer() { device_.set_progress_callback({}); }

void Reducer::begin_pass(int pass, Key step_key, GradientSquares* squares) {
  pass_ = pass;
  key_ = step_key;
  squares_ = squares;
  sent_end_ = 0;
  if (is_below_16_bits(plan_.coded.codec)) parameters_.clear_gradient_padding(compute_);
  for (const Parameter* table : parameters_.tables())
    compute_.zero(slice(parameters_.gradient(), table->used_gradient()));
}

void Reducer::add(const Parameter& ready) {
  if (ready.role == Parameter::Role::kTable) {
    measure(ready.used_gradient(), &squares_->exact);
    return send(plan_.for_tables(), ready.used_gradient());
  }
  const Index end = ready.place.end;
  if (end > parameters_.coded().end) return;  // It waits for the rest.
  const Range bucket{sent_end_, end / kBlock * kBlock};
  if (bucket.size() < smallest_bucket(device_) || (voter_ != nullptr && voter_->needs_norm()))
    return;
  measure(bucket, &squares_->coded);
  send(plan_.coded, bucket);
  sent_end_ = bucket.end;
}

void Reducer::add_rest() {
  const Range rest{sent_end_, parameters_.coded().end};
  measure(rest, &squares_->coded);
  measure({parameters_.coded().end, parameters_.trained().end}, &squares_->exact);
  send(plan_.coded, rest);
  send(plan_.for_sensitive(), parameters_.sensitive());
  send(plan_.exact, parameters_.exact());
}

void Reducer::measure(Range bucket, double* squares) {
  const TraceSpan span(compute_, Activity::kCompute, "gradient norm");
  compute_.run(ops::AddUp{ops::Summand::kSquare, slice(parameters_.gradient(), bucket), squares});
}

void Reducer::send(const Method& method, Range bucket) {
  if (bucket.empty()) return;
  const Floats gradient = slice(parameters_.gradient(), bucket);
  if (voter_ != nullptr) voter_->cast(bucket);
  if (!plan_.exchanges()) return;
  compute_.record(*bucket_ready_);
  stream_->wait(*bucket_ready_);
  connection_.allreduce->start(
      {method, gradient, slice(output(), bucket), key_, bucket.begin / kBlock, pass_});
}

void Reducer::progress_until(Event& event) {
  // Only MPI through the host needs this. For NCCL nothing is left to do, and the wait polls it.
  constexpr double kLongest = 1;
  for (const double start = now(); !event.reached() && now() - start < kLongest;) {
    // NCCL's proxy thread, the loader and the saver may be waiting for this core.
    if (!connection_.allreduce->progress()) std::this_thread::yield();
  }
  event.synchronize();
}

void Reducer::finish_pass() {
  connection_.allreduce->finish();
  stream_->record(*summed_);
  compute_.wait(*summed_);
}

SummedGradient Reducer::sum(double coded_squares, bool with_norm) {
  if (!with_norm) return {output()};
  double* squares = sum_squares_.span().data();
  compute_.zero(sum_squares_.span());
  compute_.run(ops::AddUp{ops::Summand::kSquare, slice(output(), parameters_.coded()), squares});
  const auto add_uncoded = [&](Range range) {
    compute_.run(ops::AddUp{ops::Summand::kSquare, slice(output(), range), squares + 1});
  };
  add_uncoded({parameters_.coded().end, parameters_.trained().end});
  for (const Parameter* table : parameters_.tables()) add_uncoded(table->used_gradient());
  return {.values = output(),
          .norm = {0, squares, correction_.weight, correction_.noise * coded_squares}};
}

Index Reducer::bytes_per_step(Codec codec) const {
  ExchangePlan plan = plan_;
  plan.coded.codec = codec;
  return connection_.allreduce->bytes_to_send(plan.coded, parameters_.coded().size()) +
         connection_.allreduce->bytes_to_send(plan.for_sensitive(),
                                              parameters_.sensitive().size()) +
         connection_.allreduce->bytes_to_send(plan_.exact, parameters_.exact().size());
}

}  // namespace lockstep
