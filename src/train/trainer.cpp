#include "src/train/trainer.h"

#include <cmath>
#include <utility>

#include "ops/base/trace.h"

namespace lockstep {

Trainer::Worker::Worker(const WorkerRanks& own, const SyncContext& context,
                        const OptimizerSettings& settings, bool overlaps_gather)
    : ranks(own),
      optimizer(optimizer_after(own.plan.compressed.codec, settings), context.parameters,
                context.device, context.stream, own.group, context.backend),
      gather(context.parameters.partition().is_on()
                 ? std::make_unique<WeightGather>(context, overlaps_gather)
                 : nullptr),
      reducer(
          context, settings, [this] { return gather && gather->progress(); },
          gather ? &gather->node() : nullptr) {}

Trainer::Trainer(const Job& job, Backend backend, const ExchangePlan& plan,
                 const TrainSettings& settings, const Sampler& sampler, Replica& replica,
                 int threads)
    : job_(job),
      sampler_(sampler),
      seed_(settings.seed),
      round_steps_(settings.exchange.local.every),
      replica_(replica),
      ranks_(workers_of_rank(job, plan, settings.exchange.local)),
      outer_loop_({job, backend, plan, replica.model.parameters(), replica.device, *replica.stream},
                  settings.exchange, settings.seed, threads, ranks_, settings.dry_run) {
  // A CPU would gather with the cores that compute.
  const bool overlaps_gather = !replica.device.is_host();
  for (const WorkerRanks& own : ranks_) {
    workers_.emplace_back(own,
                          SyncContext{own.group, backend, own.plan, replica.model.parameters(),
                                      replica.device, *replica.stream},
                          settings.optimizer, overlaps_gather);
  }
}

StepResult Trainer::step(TrainState& state, double rate, unsigned requests) {
  const TraceSpan whole(replica_.stream->trace, Activity::kOther, "step");
  charged_until_ = now();
  const Index outer_bytes = outer_loop_.bytes_sent();
  StepResult result;
  Notices own;
  std::vector<Index> samples;
  for (size_t i = 0; i < workers_.size(); ++i) {
    const StepResult of_worker =
        step_worker({workers_[i], outer_loop_.swap_in(i, state), state}, rate, requests);
    own.add(of_worker.notices);
    samples.push_back(of_worker.samples);
    if (i == 0) result = of_worker;
  }
  if ((own.requests & kDropRequest) != 0) return result;
  state = sampler_.after_batch(state);
  result.notices = outer_loop_.after_step(state, samples, std::move(own));
  charge(times_.waiting);
  workers_.front().last_bytes = result.bytes_sent;
  result.bytes_sent += outer_loop_.bytes_sent() - outer_bytes;
  return result;
}

bool Trainer::skip_missed_steps(TrainState& state) {
  const Index before = state.step;
  for (const Index step = outer_loop_.rejoin(state); state.step < step;)
    state = sampler_.after_batch(state);
  return state.step > before;
}

StepResult Trainer::step_worker(Work work, double rate, unsigned requests) {
  Worker& worker = work.worker;
  Reducer& reducer = worker.reducer;
  const TrainState& state = work.state;
  const TrainState next = sampler_.after_batch(state);
  const int turns = worker.ranks.plan.turns();
  const Index bytes_before = reducer.bytes_sent();
  Index samples = 0;
  for (const int shard : worker.ranks.shards) {
    samples += sampler_.shard_at(state, shard).size();
    work.predictions += sampler_.select(state, sampler_.shard_at(state, shard)).weight();
  }
  if (samples == 0)
    return {.notices = {requests}};  // The last batch of an epoch may be that short.
  reducer.touched_rows().unite(state.step, [&] { find_touched_rows(worker, state); });
  reducer.begin_step({key_for(seed_, Purpose::kCodec).with(state.step), samples, loss_scale(work)});
  charge(times_.data);

  for (int turn = 0; turn < turns; ++turn) {
    const Range shard = shard_in(worker, state, turn);
    Pass pass = pass_for(work, reducer.begin_shard(turn, shard.size()));
    charge(times_.waiting);
    pass.gradient_ready = [&](const Parameter& ready) {
      reducer.add(ready);
    };  // Sending starts here.
    forward_backward(work, shard, pass, selection_after(work, turn));
    reducer.end_shard();
    charge(times_.compute);
  }
  // The host prepares the next step while the device and the network are at work.
  try {
    job_.while_busy([&] { replica_.loader.prefetch(selection_after(work, turns - 1)); });
  } catch (const Error& error) {  // The next step will meet bad input again, and this one is sound.
    if (error.status() != ExitStatus::kBadInput) throw;
  }
  reducer.touched_rows().look_ahead(next.step, turns * sampler_.largest_shard(),
                                    [&] { find_touched_rows(worker, next); });
  charge(times_.data);
  if (worker.gather) worker.gather->finish();  // A rank with no samples has not waited for it.
  reducer.wait_for_device();
  charge(times_.compute);
  const Reducer::Result reduced =
      reducer.finish(requests | (read_error_ ? kDropRequest : kNoRequest));
  charge(times_.waiting);

  StepResult result{.totals = reduced.totals,
                    .predictions = work.predictions,
                    .samples = samples,
                    .is_skipped = !reduced.sum,
                    .notices = {reduced.requests},
                    .bytes_sent = reducer.bytes_sent() - bytes_before};
  if (reduced.sum) {
    worker.optimizer.step(*reduced.sum, rate, ++work.counters.updates);
    if (worker.gather) worker.gather->start();
    replica_.model.parameters().track_statistics(*replica_.stream, reduced.sum->values, samples);
    result.gradient_norm = reducer.gradient_norm();
    work.counters.skipped_in_a_row = 0;
    if (replica_.model.precision() == Precision::kFp16) work.counters.loss_scale.after_calm_step();
  } else if ((reduced.requests & kDropRequest) == 0) {
    result.notices.faults = skip(work, reduced);
  }
  charge(times_.update);
  return result;
}

// Runs a shard in micro-batches. `afterwards` is the one that follows, which the loader may read
// ahead.
void Trainer::forward_backward(const Work& work, Range shard, Pass pass,
                               const Selection& afterwards) {
  Model& model = replica_.model;
  const GradientReady at_the_end = std::exchange(pass.gradient_ready, {});
  const auto give_zeros = [&] {  // Every rank must cut the same buckets.
    pass.stream.zero(model.parameters().gradient().first(model.parameters().fp32().end));
    model.announce_gradients(at_the_end);
  };
  if (shard.empty()) give_zeros();
  for (Range left = shard; !left.empty();) {
    const std::optional<Batch> fetched = fetch(sampler_.first_micro_batch(work.state, left));
    if (!fetched) return give_zeros();
    const Batch& batch = *fetched;
    pass.take(batch);
    pass.first_sample = left.begin - work.state.offset;
    pass.accumulate = left.begin > shard.begin;
    left.begin += batch.samples;
    replica_.loader.read_ahead(left.empty() ? afterwards
                                            : sampler_.first_micro_batch(work.state, left));
    if (left.empty()) pass.gradient_ready = at_the_end;
    model.forward(pass, batch.inputs);
    model.backward(pass);
  }
}

// If a file has become unreadable, the ranks drop the step together and can save the weights before
// it. Workers that take local steps would not hear of it in time.
std::optional<Batch> Trainer::fetch(const Selection& selection) {
  std::optional<Batch> batch;
  try {
    job_.while_busy([&] { batch = replica_.loader.fetch(selection); });
  } catch (const Error& error) {
    if (error.status() != ExitStatus::kBadInput || outer_loop_.divides_job()) throw;
    read_error_ = error;
  }
  return batch;
}

// Empty past the worker's last shard.
Range Trainer::shard_in(const Worker& worker, const TrainState& state, int turn) const {
  const WorkerRanks& own = worker.ranks;
  const int index = own.plan.shard_in(turn, own.group.rank());
  return index < std::ssize(own.shards) ? sampler_.shard_at(state, own.shards[index]) : Range();
}

// The micro-batch that this rank runs after that turn. Its shards are its rank, and every
// size-th number from there.
Selection Trainer::selection_after(const Work& work, int turn) const {
  const WorkerRanks& own = work.worker.ranks;
  const int index = own.plan.shard_in(turn, own.group.rank());
  const Range next_shard = index < std::ssize(own.shards)
                               ? sampler_.shard_at(work.state, own.shards[index] + job_.size())
                               : Range();
  if (!next_shard.empty()) return sampler_.first_micro_batch(work.state, next_shard);
  const TrainState next_step = sampler_.after_batch(work.state);
  return sampler_.first_micro_batch(next_step, sampler_.shard_at(next_step, job_.rank()));
}

void Trainer::find_touched_rows(const Worker& worker, const TrainState& state) {
  const TraceSpan span(replica_.stream->trace, Activity::kData, "touched rows");
  for (int turn = 0; turn < worker.ranks.plan.turns(); ++turn) {
    const Range shard = shard_in(worker, state, turn);
    const Selection selection = sampler_.select(state, shard);
    const auto count = [&](Index of_a_sample) {
      return selection.rows(selection.indices) * (selection.data->is_packed() ? 1 : of_a_sample);
    };
    ids_.resize(count(size_of(replica_.task.input)));
    labels_.resize(count(replica_.task.labels_in_sample()));
    job_.while_busy([&] { selection.read({.ids = ids_, .labels = labels_}); });
    for (const Parameter* table : replica_.model.parameters().tables())
      table->want_rows({ids_, labels_});
  }
}

float Trainer::loss_scale(const Work& work) const {
  return replica_.model.precision() == Precision::kFp16 ? work.counters.loss_scale.value() : 1;
}

Pass Trainer::pass_for(const Work& work, LossTotals* totals) const {
  Pass pass{.stream = *replica_.stream,
            .training = true,
            .key = key_for(seed_, Purpose::kDropout).with(work.state.step),
            .continues = replica_.task.streams && work.state.offset > 0,
            .gradient_scale = loss_scale(work) / static_cast<float>(work.predictions)};
  pass.totals = totals;
  return pass;
}

// There is no fault if the loss scale was to blame, and has shrunk.
std::vector<Fault> Trainer::skip(const Work& work, const Reducer::Result& reduced) {
  const WorkerRanks& own = work.worker.ranks;
  ++work.counters.skipped;
  std::vector<Fault> faults;
  if (replica_.model.precision() != Precision::kFp16 || !std::isfinite(reduced.totals.loss) ||
      !work.counters.loss_scale.after_overflow()) {
    const int culprit = reduced.bad_shard % own.group.size();
    std::string tensor;
    if (own.group.rank() == culprit)
      tensor = find_bad_tensor(work, reduced.bad_shard / own.group.size());
    own.group.broadcast(tensor, culprit);
    const Index step = work.state.step + 1;
    faults.push_back({step, step, 1, ++work.counters.skipped_in_a_row,
                      own.shards[reduced.bad_shard] % job_.size(), tensor});
  }
  // The state that layers carry to the next batch may be as bad as the step was.
  for (const Node& node : replica_.model.nodes()) {
    const Floats carried = node.layer->carried();
    for (const int shard : carried.empty() ? std::span<const int>() : own.shards) {
      for (const Range range : carried_by(shard, carried))
        replica_.stream->zero(slice(carried, range));
    }
  }
  return faults;
}

// Takes the shard through the model again, and this time looks at every tensor on the way.
std::string Trainer::find_bad_tensor(const Work& work, int turn) {
  std::string found;
  const Buffer<LossTotals> totals(replica_.device, 1);
  Pass pass = pass_for(work, totals.span().data());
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
  if (const Range shard = shard_in(work.worker, work.state, turn); !shard.empty())
    forward_backward(work, shard, pass, {});
  return found.empty() ? "the gradient as a whole" : found;
}

// A rank has room for what all streams of the text carry, and keeps its own shards' up to date.
std::array<Range, 2> Trainer::carried_by(int shard, ConstFloats carried) const {
  const Index half = std::ssize(carried) / 2;
  const Index width = half / sampler_.streams();
  Range own = sampler_.part_of({0, sampler_.streams()}, shard);
  // Other sites' streams go with the nearest shard, so that a checkpoint has the whole tensor.
  if (shard == 0) own.begin = 0;
  if (shard + 1 == sampler_.shards()) own.end = sampler_.streams();
  return {Range{own.begin * width, own.end * width},
          Range{half + own.begin * width, half + own.end * width}};
}

StateDict Trainer::state_dict(const TrainState& state) {
  outer_loop_.load_global_weights();
  StateDict tensors = replica_.model.parameters().state_dict();
  std::vector<StateDict> of_optimizers;
  for (const Worker& worker : workers_) {
    of_optimizers.push_back(worker.reducer.state_dict());
    std::ranges::move(worker.optimizer.state_dict(), std::back_inserter(of_optimizers.back()));
  }
  outer_loop_.add_state(tensors, state, of_optimizers);
  const Index streams = sampler_.streams();
  for (const Node& node : replica_.model.nodes()) {
    const Floats carried = node.layer->carried();
    for (int shard = 0; shard < sampler_.shards() && !carried.empty(); ++shard) {
      for (const Range range : carried_by(shard, carried)) {
        tensors.push_back({"carried/" + node.name,
                           {2, streams, std::ssize(carried) / (2 * streams)},
                           range,
                           shard % job_.size() == job_.rank() ? slice(carried, range) : Floats(),
                           shard,
                           StateTensor::IfAbsent::kKeep});  // After a change of --batch it is zero.
      }
    }
  }
  return tensors;
}

double Trainer::outer_bytes_per_step() const {
  return static_cast<double>(outer_loop_.bytes_per_round()) / static_cast<double>(round_steps_);
}

double Trainer::bytes_per_step() const {
  const Worker& first = workers_.front();
  return outer_bytes_per_step() +
         static_cast<double>(first.reducer.bytes_per_step(first.ranks.plan.compressed.codec));
}

double Trainer::measured_bytes_per_step() const {
  return outer_bytes_per_step() + static_cast<double>(workers_.front().last_bytes);
}

double Trainer::fp32_bytes_per_step() const {
  const Index of_round = outer_loop_.fp32_bytes_per_round();
  return static_cast<double>(of_round > 0 ? of_round
                                          : workers_.front().reducer.bytes_per_step(Codec::kFp32));
}

std::string Trainer::describe_exchange() const {
  const std::string outer = outer_loop_.describe(bytes_per_step());
  const Worker& first = workers_.front();
  if (outer.empty()) return first.reducer.describe();
  const bool is_site_of_ranks = !outer_loop_.divides_job() && first.ranks.plan.exchanges();
  return is_site_of_ranks ? first.reducer.describe() + "\n" + outer : outer;
}

}  // namespace lockstep
