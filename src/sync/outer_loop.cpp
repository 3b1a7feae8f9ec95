#include "src/sync/outer_loop.h"

#include "ops/base/trace.h"
#include "src/job/shared_errors.h"

namespace lockstep {

OuterLoop::OuterLoop(SyncContext context, const LocalStepSettings& settings, Key key,
                     std::span<const WorkerRanks> workers)
    : context_(std::move(context)), settings_(settings), key_(key) {
  if (!settings.are_taken()) return;
  average_.emplace(context_);
  reports_.emplace(context_.group);
  global_ = zeros();
  momentum_ = zeros();
  piece_ = {context_.device, std::min(global_.size(), Index{1} << 20)};
  squares_ = {context_.device, 1};
  for (const WorkerRanks& ranks : workers)
    workers_.push_back({ranks, context_.plan.turns() > 1 ? zeros() : Buffer<float>(), zeros()});
}

Buffer<float> OuterLoop::zeros() const {
  Buffer<float> buffer(context_.device, context_.parameters.flat_size());
  context_.stream.zero(buffer.span());
  return buffer;
}

// A rank's only worker leaves the model only while no average is under way, so it can borrow the
// average's memory.
Floats OuterLoop::home_of(const LocalWorker* worker) const {
  if (worker == nullptr) return global_.span();
  return worker->weights.size() > 0 ? worker->weights.span() : average_->scratch();
}

Floats OuterLoop::weights_of(const LocalWorker* worker) const {
  return worker == in_model_ ? context_.parameters.values() : home_of(worker);
}

void OuterLoop::move_into_model(const LocalWorker* worker) {
  if (worker == in_model_) return;
  const Floats model = context_.parameters.values();
  if (in_model_ != nullptr) context_.stream.copy(model, home_of(in_model_));
  context_.stream.copy(home_of(worker), model);
  context_.parameters.refresh_working_copy(context_.stream);
  in_model_ = worker;
}

StepCounters& OuterLoop::swap_in(size_t worker, TrainState& state) {
  const bool model_is_global =
      !std::exchange(state.has_final_average, false) && in_model_ == nullptr;
  if (!average_) return state;
  // At the start of a run, only the model has them.
  if (model_is_global) context_.stream.copy(context_.parameters.values(), global_.span());
  if (!std::exchange(workers_[worker].position.has_weights, true))
    context_.stream.copy(global_.span(), home_of(&workers_[worker]));
  move_into_model(&workers_[worker]);
  return workers_[worker].position;
}

Notices OuterLoop::after_step(TrainState& state, Notices own) {
  if (!average_) return own;
  const TraceSpan span(context_.stream, Activity::kCompute, "outer step");
  if (!workers_.front().ranks.group.is_leader())
    own.faults.clear();  // Its first rank has them too.
  reports_->add(own);
  average_->take_turns();
  if (state.step % settings_.every == 0) {
    apply_outer_updates(
        std::numeric_limits<Index>::max());  // Only a resume with another H leaves one.
    start_average(state.step);
  }
  Notices notices;
  if (state.step == delivers_at_) deliver_reports(notices, state);
  apply_outer_updates(state.step);
  return notices;
}

void OuterLoop::apply_outer_updates(Index due_by) {
  for (LocalWorker& worker : workers_) {
    if (worker.position.merges_at == 0 || worker.position.merges_at > due_by) continue;
    apply_outer_update(weights_of(&worker), worker);
    if (&worker == in_model_) context_.parameters.refresh_working_copy(context_.stream);
    worker.position.merges_at = 0;
  }
}

void OuterLoop::apply_outer_update(Floats weights, const LocalWorker& worker) const {
  context_.stream.run(ops::Axpby{weights, 1, weights, -1, worker.sent.span()});
  context_.stream.run(ops::Axpby{weights, 1, weights, 1, global_.span()});
}

void OuterLoop::send_reports(bool checks_weights) {
  StepCounters counters;
  context_.stream.zero(squares_.span());
  for (const LocalWorker& worker : workers_) {
    if (checks_weights)
      context_.stream.run(
          ops::ReduceSum{ops::Summand::kSquare, weights_of(&worker), squares_.span().data()});
    counters.skipped += worker.ranks.group.is_leader() ? worker.position.skipped : 0;
    counters.skipped_in_a_row =
        std::max(counters.skipped_in_a_row, worker.position.skipped_in_a_row);
  }
  reports_->send(counters, read_back(context_.stream, squares_.span()).front() < kLargestSquares);
}

void OuterLoop::receive_reports(Index step) {
  if (const std::optional<int> rank = reports_->receive())
    throw SharedError(ExitStatus::kFailed,
                      fmt::format("training diverged: by step {}, the weights on rank {} are not "
                                  "finite. Lower --lr, or use --clip-norm or --warmup.",
                                  step, *rank));
}

void OuterLoop::start_average(Index step) {
  sent_at_ = step;
  delivers_at_ = step + settings_.delay;
  for (LocalWorker& worker : workers_) {
    context_.stream.copy(weights_of(&worker), worker.sent.span());
    worker.position.merges_at = delivers_at_;
  }
  send_reports(true);
  average_->start(
      [this](int turn, Floats out) {
        context_.stream.run(ops::Axpby{out, 1, workers_[turn].sent.span(), -1, global_.span()});
      },
      key_.with(step));
  ++averages_;
}

// The result is the same whenever this is done, so a save or a validation may do it early.
void OuterLoop::finish_average() {
  const Index step = std::exchange(sent_at_, 0);
  if (step == 0) return;
  const ConstFloats sum = average_->finish();
  receive_reports(step);
  for (const Range range : outer_regions())
    outer_step(sum, range, momentum_[range], global_[range], global_[range]);
}

void OuterLoop::deliver_reports(Notices& notices, TrainState& state) {
  finish_average();
  if (std::exchange(delivers_at_, 0) > 0) reports_->deliver(notices, state);
}

// The trained weights, batchnorm's statistics, and the tables.
std::array<Range, 3> OuterLoop::outer_regions() const {
  const Parameters& parameters = context_.parameters;
  return {parameters.trained(), Range{parameters.trained().end, parameters.fp32().end},
          Range{parameters.fp32().end, parameters.flat_size()}};
}

// Writes the new momentum and then the new weights of a range, by way of `partial`.
void OuterLoop::outer_step(ConstFloats sum, Range range, Floats momentum, Floats partial,
                           Floats weights) const {
  if (range.empty()) return;
  const bool is_trained =
      !outer_regions()[1].contains(range.begin);  // Statistics take the plain mean.
  const auto rate = static_cast<float>(is_trained ? settings_.outer_rate.value_or(0) : 1);
  const auto decay = static_cast<float>(is_trained ? settings_.outer_momentum.value_or(0) : 0);
  // A node counts as often as it has ranks, as its share of the batch does.
  const float share = 1 / static_cast<float>(context_.plan.shards());
  context_.stream.run(ops::Axpby{momentum, share, slice(sum, range), decay, momentum_[range]});
  context_.stream.run(ops::Axpby{partial, rate * share, slice(sum, range), 1, global_[range]});
  context_.stream.run(ops::Axpby{weights, rate * decay, momentum, 1, partial});
}

Notices OuterLoop::take_final_average(TrainState& state) {
  Notices notices;
  if (!average_ || state.step % settings_.every == 0) return notices;
  Stream& stream = context_.stream;
  deliver_reports(notices, state);
  send_reports(true);
  average_->start(
      [&](int turn, Floats out) {
        stream.copy(weights_of(&workers_[turn]), out);
        if (workers_[turn].position.merges_at > 0) apply_outer_update(out, workers_[turn]);
        stream.run(ops::Axpby{out, 1, out, -1, global_.span()});
      },
      key_.with(state.step));
  ++averages_;
  const Floats sum = average_->finish();
  receive_reports(state.step);
  reports_->deliver(notices, state);
  // Piece by piece, since the home of the worker that is in the model may be where the sum lies.
  for (const Range region : outer_regions()) {
    for_each_piece(region.size(), piece_.size(), [&](Range piece) {
      const Range range{region.begin + piece.begin, region.begin + piece.end};
      const Floats result = piece_.span().first(range.size());
      const Floats model = slice(context_.parameters.values(), range);
      outer_step(sum, range, result, slice(sum, range), result);
      stream.copy(model, slice(home_of(in_model_), range));
      stream.copy(result, model);
    });
  }
  context_.parameters.refresh_working_copy(stream);
  in_model_ = nullptr;
  state.has_final_average = true;
  return notices;
}

Notices OuterLoop::flush_notices(TrainState& state) {
  Notices notices;
  if (!average_) return notices;
  deliver_reports(notices, state);
  send_reports(false);
  receive_reports(state.step);
  reports_->deliver(notices, state);
  return notices;
}

void OuterLoop::load_global_weights() {
  finish_average();
  move_into_model(nullptr);
}

void OuterLoop::add_state(StateDict& state, const TrainState& position,
                          const std::vector<StateDict>& of_optimizers) const {
  if (!average_) return void(std::ranges::copy(of_optimizers.front(), std::back_inserter(state)));
  const auto add = [&](const char* folder, Floats flat) {
    context_.parameters.add_to(state, folder, flat, global_.size());
  };
  add("outer/momentum", momentum_.span());
  if (position.has_final_average) add("outer/weights", global_.span());
  for (size_t i = 0; i < workers_.size(); ++i) {
    const LocalWorker& worker = workers_[i];
    if (!worker.position.has_weights) continue;
    const size_t first = state.size();
    std::ranges::copy(of_optimizers[i], std::back_inserter(state));
    add("model", home_of(&worker));
    if (worker.position.merges_at > 0) add("sent", worker.sent.span());
    for (StateTensor& tensor : std::span(state).subspan(first)) tensor.worker = worker.ranks.number;
  }
}

std::vector<WorkerState> OuterLoop::worker_states() {
  std::vector<WorkerState> states;
  states.reserve(workers_.size());
  for (LocalWorker& worker : workers_) states.push_back({worker.ranks, worker.position});
  return states;
}

std::string OuterLoop::describe(double bytes) const {
  if (!average_) return "";
  const std::string head =
      fmt::format("local steps: an average every {} steps, applied {} steps later", settings_.every,
                  settings_.delay);
  const int workers = count_workers(context_.plan, settings_);
  if (workers == 1) return head + "\n  there is only one worker, so this saves nothing";
  return fmt::format(
      "{}; {}\n  rank 0 sends {} a step on average{}, against {} for every step in fp32", head,
      context_.plan.describe(count_of(workers, "worker"), average_->communicator()),
      format_bytes(bytes),
      workers_.front().ranks.group.size() > 1 ? ", with what stays in its node" : "",
      format_bytes(static_cast<double>(bytes_per_round(Codec::kFp32))));
}

}  // namespace lockstep
