#include "src/training/reducer.h"

namespace lockstep {
namespace {

// Smaller buckets would cost more in messages than they gain by leaving early.
constexpr Index kSmallestBucket = Index{1} << 17;

}  // namespace

Reducer::Reducer(const World& world, Carrier carrier, Replica& replica, const ExchangePlan& plan)
    : plan_(plan),
      correction_(plan.exchanges() ? norm_correction(plan.coded, plan.topology) : NormCorrection()),
      parameters_(replica.model.parameters()),
      compute_(*replica.stream),
      stream_(replica.device.make_stream(Urgency::kHigh)),
      bucket_ready_(replica.device.make_event()),
      summed_(replica.device.make_event()),
      separate_sum_(replica.device, plan.passes() > 1 ? parameters_.flat_size() : 0),
      sum_squares_(replica.device, 2),
      connection_(connect(world, replica.device, *stream_, plan.coded.algorithm, carrier)) {}

void Reducer::begin_pass(int pass, Key step_key, GradientSquares* squares) {
  pass_ = pass;
  key_ = step_key;
  squares_ = squares;
  sent_end_ = 0;
  if (codec_noise(plan_.coded.codec) > 0) parameters_.clear_gradient_padding(compute_);
}

void Reducer::add(Index end) {
  if (end > parameters_.coded().end) return;  // A small matrix, which waits for the rest.
  const Range bucket{sent_end_, end / kBlock * kBlock};
  if (bucket.size() >= kSmallestBucket) send(plan_.coded, bucket, &squares_->coded);
}

void Reducer::add_rest() {
  send(plan_.coded, {sent_end_, parameters_.coded().end}, &squares_->coded);
  send(plan_.exact, parameters_.exact(), &squares_->exact);
}

void Reducer::send(const Method& method, Range bucket, double* squares) {
  if (bucket.empty()) return;
  sent_end_ = bucket.end;
  const Floats gradient = slice(parameters_.gradient(), bucket);
  compute_.run(ops::AddUp{ops::Summand::kSquare, gradient, squares});
  if (!plan_.exchanges()) return;
  compute_.record(*bucket_ready_);
  stream_->wait(*bucket_ready_);
  connection_.allreduce->start(
      {method, gradient, slice(output(), bucket), key_, bucket.begin / kBlock, pass_});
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
  compute_.run(
      ops::AddUp{ops::Summand::kSquare, slice(output(), parameters_.exact()), squares + 1});
  return {.values = output(),
          .norm = {0, squares, correction_.weight, correction_.noise * coded_squares}};
}

Index Reducer::bytes_per_step(Codec codec) const {
  Method coded = plan_.coded;
  coded.codec = codec;
  return connection_.allreduce->bytes_to_send(coded, parameters_.coded().size()) +
         connection_.allreduce->bytes_to_send(plan_.exact, parameters_.exact().size());
}

}  // namespace lockstep
