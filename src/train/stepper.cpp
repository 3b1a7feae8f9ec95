#include "src/train/stepper.h"

#include <cmath>
#include <utility>

#include "ops/base/trace.h"

namespace lockstep {

StepResult Stepper::step(TrainState& state, double rate, unsigned requests, bool is_last) {
  const TraceSpan whole(replica_.stream->trace, Activity::kOther, "step");
  charged_until_ = now();
  const Index sent_before = sync_.bytes_sent();
  for (int index = 0; index < sync_.workers_here(); ++index)
    sync_.leave_worker(index,
                       step_worker({sync_.enter_worker(index, state), state}, rate, requests));
  state = sampler_.after_batch(state);
  StepResult result = sync_.end_step(state.step, is_last, state);
  charge(times_.waiting);
  result.bytes_sent = sync_.bytes_sent() - sent_before;
  return result;
}

StepResult Stepper::step_worker(Work work, double rate, unsigned requests) {
  GradientSync& sync = work.sync;
  const TrainState& state = work.state;
  const int turns = sync.plan().turns();
  Index samples = 0;
  for (const int shard : work.shards) {
    samples += sampler_.shard_at(state, shard).size();
    work.predictions += sampler_.select(state, sampler_.shard_at(state, shard)).weight();
  }
  if (samples == 0) return {.requests = requests};  // The last batch of an epoch may be that short.
  sync.touched_rows().unite(state.step, [&] { find_touched_rows(work, state); });
  sync.begin_step({key_for(seed_, Purpose::kCodec).with(state.step), samples, loss_scale(work)});
  charge(times_.data);
  for (int turn = 0; turn < turns; ++turn) {
    LossTotals* totals =
        sync.begin_shard(turn, sampler_.shard_at(state, shard_in(work, turn)).size());
    charge(times_.waiting);
    run_shard(work, turn, totals);
    sync.end_shard();
    charge(times_.compute);
  }
  replica_.loader.prefetch(selection_after(work, turns - 1));
  const TrainState next = sampler_.after_batch(state);
  sync.touched_rows().look_ahead(next.step, turns * sampler_.largest_shard(),
                                 [&] { find_touched_rows(work, next); });
  charge(times_.data);
  sync.wait_for_device();
  charge(times_.compute);
  const Agreement agreement = sync.agree(requests);
  charge(times_.waiting);
  StepResult result{
      agreement.totals, work.predictions, agreement.bad_shard >= 0, {}, agreement.requests};
  if (result.is_skipped) {
    result.fault = skip(work, agreement);
  } else {
    work.counters.skipped_in_a_row = 0;
    sync.finish_step(rate, ++work.counters.updates);
    result.gradient_norm = sync.gradient_norm();
    if (replica_.model.precision() == Precision::kFp16) work.counters.loss_scale.after_calm_step();
  }
  charge(times_.update);
  return result;
}

// Past the worker's last shard, it gives a number that no shard has.
int Stepper::shard_in(const Worker& worker, int turn) const {
  const int index = worker.sync.plan().shard_in(turn, worker.sync.group().rank());
  return index < std::ssize(worker.shards) ? worker.shards[index] : sampler_.shards();
}

// The micro-batch that this rank takes up after that turn. Its shards are its rank, and every
// size-th number from there.
Selection Stepper::selection_after(const Work& work, int turn) const {
  const Range next_shard = sampler_.shard_at(work.state, shard_in(work, turn) + group_.size());
  if (!next_shard.empty()) return sampler_.first_micro_batch(work.state, next_shard);
  const TrainState next_step = sampler_.after_batch(work.state);
  return sampler_.first_micro_batch(next_step, sampler_.shard_at(next_step, group_.rank()));
}

void Stepper::find_touched_rows(const Worker& worker, const TrainState& state) {
  const TraceSpan span(replica_.stream->trace, Activity::kData, "touched rows");
  for (int turn = 0; turn < worker.sync.plan().turns(); ++turn) {
    const Range shard = sampler_.shard_at(state, shard_in(worker, turn));
    ids_.resize(shard.size() * size_of(replica_.task.input));
    labels_.resize(shard.size() * replica_.task.labels_in_sample());
    sampler_.select(state, shard).read({.ids = ids_, .labels = labels_});
    for (const Parameter* table : replica_.model.parameters().tables())
      table->want_rows({ids_, labels_});
  }
}

void Stepper::run_shard(const Work& work, int turn, LossTotals* totals) {
  Pass pass = pass_for(work);
  pass.gradient_ready = [&sync = work.sync](const Parameter& ready) { sync.on_gradient(ready); };
  if (const Range shard = sampler_.shard_at(work.state, shard_in(work, turn)); !shard.empty())
    return run_micro_batches(work.state, shard, pass, totals, selection_after(work, turn));
  const Parameters& parameters = replica_.model.parameters();
  pass.stream.zero(parameters.gradient().first(parameters.fp32().end));
  replica_.model.announce_gradients(pass.gradient_ready);  // Every rank must cut the same buckets.
}

// `afterwards` is the micro-batch that follows the shard, which the loader may read ahead.
void Stepper::run_micro_batches(const TrainState& state, Range shard, Pass pass, LossTotals* totals,
                                const Selection& afterwards) {
  Model& model = replica_.model;
  pass.totals = totals;
  const GradientReady at_the_end = std::exchange(pass.gradient_ready, {});
  for (Range left = shard; !left.empty();) {
    const Batch batch = replica_.loader.fetch(sampler_.first_micro_batch(state, left));
    pass.take(batch);
    pass.first_sample = left.begin - state.offset;
    pass.accumulate = left.begin > shard.begin;
    left.begin += batch.samples;
    replica_.loader.read_ahead(left.empty() ? afterwards : sampler_.first_micro_batch(state, left));
    if (left.empty()) pass.gradient_ready = at_the_end;
    model.forward(pass, batch.inputs);
    model.backward(pass);
  }
}

float Stepper::loss_scale(const Work& work) const {
  return replica_.model.precision() == Precision::kFp16 ? work.counters.loss_scale.value() : 1;
}

Pass Stepper::pass_for(const Work& work) const {
  return {.stream = *replica_.stream,
          .training = true,
          .key = key_for(seed_, Purpose::kDropout).with(work.state.step),
          .continues = replica_.task.streams && work.state.offset > 0,
          .gradient_scale = loss_scale(work) / static_cast<float>(work.predictions)};
}

// There is no fault if the loss scale was to blame, and has shrunk.
std::optional<Fault> Stepper::skip(const Work& work, const Agreement& agreement) {
  ++work.counters.skipped;
  std::optional<Fault> fault;
  if (replica_.model.precision() != Precision::kFp16 || !std::isfinite(agreement.totals.loss) ||
      !work.counters.loss_scale.after_overflow()) {
    const ProcessGroup& ranks = work.sync.group();
    const int culprit = agreement.bad_shard % ranks.size();
    std::string tensor;
    if (ranks.rank() == culprit) tensor = find_bad_tensor(work, agreement.bad_shard / ranks.size());
    ranks.broadcast(tensor, culprit);
    fault = {work.state.step + 1, work.shards[agreement.bad_shard] % group_.size(), tensor,
             ++work.counters.skipped_in_a_row};
  }
  // The state that layers carry to the next batch may be as bad as the step was.
  for (const Node& node : replica_.model.nodes()) {
    const Floats carried = node.layer->carried();
    for (const int shard : carried.empty() ? std::span<const int>() : work.shards) {
      for (const Range part : carried_by(shard, carried))
        replica_.stream->zero(slice(carried, part));
    }
  }
  return fault;
}

// Takes the shard through the model again, and this time looks at every tensor on the way.
std::string Stepper::find_bad_tensor(const Work& work, int turn) {
  std::string found;
  const Buffer<LossTotals> totals(replica_.device, 1);
  Pass pass = pass_for(work);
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
  run_micro_batches(work.state, sampler_.shard_at(work.state, shard_in(work, turn)), pass,
                    totals.span().data());
  return found.empty() ? "the gradient as a whole" : found;
}

// A rank has room for what all streams of the text carry, and keeps its own shards' up to date.
std::array<Range, 2> Stepper::carried_by(int shard, ConstFloats carried) const {
  const Index half = std::ssize(carried) / 2;
  const Index width = half / sampler_.streams();
  const Range own = piece_of({0, sampler_.streams()}, shard, sampler_.shards());
  return {Range{own.begin * width, own.end * width},
          Range{half + own.begin * width, half + own.end * width}};
}

StateDict Stepper::state_dict(bool with_sync) const {
  sync_.settle();
  StateDict state = replica_.model.parameters().state_dict();
  if (with_sync) std::ranges::move(sync_.state_dict(), std::back_inserter(state));
  const Index streams = sampler_.streams();
  for (const Node& node : replica_.model.nodes()) {
    const Floats carried = node.layer->carried();
    for (int shard = 0; shard < sampler_.shards() && !carried.empty(); ++shard) {
      for (const Range part : carried_by(shard, carried)) {
        state.push_back({"carried/" + node.name,
                         {2, streams, std::ssize(carried) / (2 * streams)},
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
