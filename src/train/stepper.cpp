#include "src/train/stepper.h"

#include <cmath>
#include <utility>

#include "ops/base/trace.h"

namespace lockstep {

StepResult Stepper::step(TrainState& state, double rate, unsigned requests) {
  const TraceSpan whole(replica_.stream->trace, Activity::kOther, "step");
  auto charge = [last = now()](double& part) mutable {
    const double since = std::exchange(last, now());
    part += last - since;
  };
  const Index sent_before = sync_.bytes_sent();
  const Range batch = sampler_.batch_at(state);
  predictions_ = sampler_.select(state, batch).weight();
  find_touched_rows(state);
  sync_.begin_step(
      {key_for(seed_, Purpose::kCodec).with(state.step), batch.size(), loss_scale(state)});
  charge(times_.data);
  for (int turn = 0; turn < plan_.turns(); ++turn) {
    LossTotals* totals = sync_.begin_shard(turn, shard_at(state, turn).size());
    charge(times_.waiting);
    run_shard(state, turn, totals);
    sync_.end_shard();
    charge(times_.compute);
  }
  const TrainState before = std::exchange(state, sampler_.after_batch(state));
  replica_.loader.prefetch(sampler_.first_micro_batch(state, shard_at(state, 0)));
  charge(times_.data);
  sync_.wait_for_device();
  charge(times_.compute);
  StepResult result{sync_.agree(requests), predictions_};
  charge(times_.waiting);
  if (result.bad_shard < 0) {
    state.skipped_in_a_row = 0;
    sync_.finish_step(rate, ++state.updates);
    if (replica_.model.precision() == Precision::kFp16) state.loss_scale.after_calm_step();
  } else {
    skip(before, state, result);
  }
  charge(times_.update);
  result.bytes_sent = sync_.bytes_sent() - sent_before;
  return result;
}

void Stepper::find_touched_rows(const TrainState& state) {
  const std::vector<Parameter*>& tables = replica_.model.parameters().tables();
  for (Parameter* table : tables) table->rows.clear();
  for (int turn = 0; turn < plan_.turns() && !tables.empty(); ++turn) {
    const TraceSpan span(replica_.stream->trace, Activity::kData, "touched rows");
    const Range shard = shard_at(state, turn);
    ids_.resize(shard.size() * size_of(replica_.task.input));
    labels_.resize(shard.size() * replica_.task.labels_in_sample());
    sampler_.select(state, shard).read({.ids = ids_, .labels = labels_});
    for (const Parameter* table : tables) table->want_rows({ids_, labels_});
  }
}

void Stepper::run_shard(const TrainState& state, int turn, LossTotals* totals) {
  Pass pass = pass_at(state);
  pass.gradient_ready = [this](const Parameter& ready) { sync_.on_gradient(ready); };
  if (const Range shard = shard_at(state, turn); !shard.empty()) {
    const Range next_shard = shard_at(state, turn + 1);
    const TrainState next_step = sampler_.after_batch(state);
    return run_micro_batches(state, shard, pass, totals,
                             next_shard.empty()
                                 ? sampler_.first_micro_batch(next_step, shard_at(next_step, 0))
                                 : sampler_.first_micro_batch(state, next_shard));
  }
  const Parameters& parameters = replica_.model.parameters();
  pass.stream.zero(parameters.gradient().first(parameters.exact().end));
  replica_.model.announce_gradients(pass.gradient_ready);  // Every rank must cut the same buckets.
}

// `afterwards` is the micro-batch that follows the shard, which the loader may read ahead.
void Stepper::run_micro_batches(const TrainState& state, Range shard, Pass pass, LossTotals* totals,
                                const Selection& afterwards) {
  Model& model = replica_.model;
  const GradientReady at_the_end = std::exchange(pass.gradient_ready, {});
  for (Range left = shard; !left.empty();) {
    const Batch batch = replica_.loader.fetch(sampler_.first_micro_batch(state, left));
    pass.samples = batch.samples;
    pass.tokens = batch.tokens;
    pass.first_sample = left.begin - state.offset;
    pass.accumulate = left.begin > shard.begin;
    left.begin += batch.samples;
    replica_.loader.read_ahead(left.empty() ? afterwards : sampler_.first_micro_batch(state, left));
    if (left.empty()) pass.gradient_ready = at_the_end;
    const ConstTensor outputs = model.forward(pass, batch.inputs);
    replica_.loss.add(pass.stream, batch, outputs, totals, model.output_gradient(pass.samples),
                      pass.gradient_scale);
    model.backward(pass);
  }
}

float Stepper::loss_scale(const TrainState& state) const {
  return replica_.model.precision() == Precision::kFp16 ? state.loss_scale.value() : 1;
}

Pass Stepper::pass_at(const TrainState& state) const {
  return {.stream = *replica_.stream,
          .training = true,
          .key = key_for(seed_, Purpose::kDropout).with(state.step),
          .continues = replica_.task.streams && state.offset > 0,
          .gradient_scale = loss_scale(state) / static_cast<float>(predictions_)};
}

void Stepper::skip(const TrainState& before, TrainState& state, StepResult& result) {
  ++state.skipped;
  result.rescaled = replica_.model.precision() == Precision::kFp16 &&
                    std::isfinite(result.totals.loss) && state.loss_scale.after_overflow();
  if (!result.rescaled) {
    ++state.skipped_in_a_row;
    const int culprit = result.bad_shard % plan_.ranks();
    if (group_.rank() == culprit)
      result.bad_tensor = find_bad_tensor(before, result.bad_shard / plan_.ranks());
    group_.broadcast(result.bad_tensor, culprit);
  }
  // The state that layers carry to the next batch may be as bad as the step was.
  for (const Node& node : replica_.model.nodes()) replica_.stream->zero(node.layer->carried());
}

// Takes the shard through the model again, and this time looks at every tensor on the way.
std::string Stepper::find_bad_tensor(const TrainState& state, int turn) {
  std::string found;
  const Buffer<LossTotals> totals(replica_.device, 1);
  Pass pass = pass_at(state);
  pass.stream.zero(totals.span());
  pass.probe = [&](const std::string& name, ConstTensor values) {
    if (!found.empty()) return;
    const bool is_gradient = name.starts_with("the gradient");
    double squares = 0;
    for (const double value : read_back(pass.stream, values)) squares += value * value;
    if (is_gradient ? !(squares < kLargestSquares) : !std::isfinite(squares)) found = name;
    if (is_gradient && !std::isfinite(read_back(pass.stream, totals.span())[0].loss))
      found = "the loss";
  };
  run_micro_batches(state, shard_at(state, turn), pass, totals.span().data());
  return found.empty() ? "the gradient as a whole" : found;
}

StateDict Stepper::state_dict(bool with_sync) const {
  StateDict state = replica_.model.parameters().state_dict();
  if (with_sync) std::ranges::move(sync_.state_dict(), std::back_inserter(state));
  // A rank has room for what all streams of the text carry, and keeps its own shards' up to date.
  const Index streams = sampler_.streams();
  for (const Node& node : replica_.model.nodes()) {
    const Floats carried = node.layer->carried();
    for (int shard = 0; shard < plan_.shards() && !carried.empty(); ++shard) {
      const Index width = std::ssize(carried) / (2 * streams);
      const Range own = piece_of({0, streams}, shard, plan_.shards());
      for (const Index first : {own.begin, streams + own.begin}) {
        const Range part{first * width, (first + own.size()) * width};
        state.push_back({"carried/" + node.name,
                         {2, streams, width},
                         part,
                         shard % group_.size() == group_.rank() ? slice(carried, part) : Floats(),
                         shard,
                         StateTensor::IfAbsent::kKeep});  // After a change of --batch it is zero.
      }
    }
  }
  return state;
}

}  // namespace lockstep
