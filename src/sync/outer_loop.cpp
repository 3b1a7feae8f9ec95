#include "src/sync/outer_loop.h"

#include "ops/base/trace.h"

namespace lockstep {
namespace {

constexpr Index kAnyStep = std::numeric_limits<Index>::max();

}  // namespace

OuterLoop::OuterLoop(SyncContext context, const ExchangeSettings& settings, Index seed, int threads,
                     std::span<const WorkerRanks> workers, bool is_dry)
    : context_(std::move(context)), settings_(settings.local) {
  if (!settings_.are_taken()) return;
  const ExchangePlan& plan = context_.plan;
  const outer::Rule rule{is_site() ? settings_.sites.count() : count_workers(plan, settings_),
                         settings_.is_sparse ? Codec::kFp32 : settings.codec,
                         settings_.sparse_share.value_or(0),
                         settings_.outer_rate.value_or(0),
                         settings_.outer_momentum.value_or(0),
                         static_cast<std::uint64_t>(seed)};
  model_ = std::make_unique<HostWeights>(context_, workers.front().group);
  // More threads would take a CPU's cores from its steps in bursts, and hold all of them up.
  rounds_ = std::make_unique<Rounds>(context_, settings_, rule,
                                     context_.device.is_host() ? 1 : threads, workers, is_dry);
  if (!is_site()) reports_ = std::make_unique<RoundReports>(context_.group);
  outer::Loop* loop = rounds_->loop();
  for (const WorkerRanks& ranks : workers)
    workers_.push_back({ranks, loop != nullptr ? &loop->workers()[workers_.size()] : nullptr});
  const auto bytes_of = [&](const outer::Layout& layout) {
    return is_site() ? layout.bytes()
                     : outer::group_bytes_per_round(layout, std::min(rule.workers, plan.ranks()));
  };
  bytes_per_round_ = bytes_of(rounds_->layout());
  fp32_bytes_per_round_ = bytes_of({rounds_->layout().tensors(), {rule.workers}});
}

void OuterLoop::begin(const TrainState& state, Index last_step, SiteEntry entry, SiteState saved) {
  if (!rounds_) return;
  last_step_ = last_step;
  if (!state.has_final_average) model_->read(global());
  if (is_site()) rounds_->join(std::move(entry), std::move(saved));
}

void OuterLoop::resume(TrainState& state) {
  if (!is_site()) return;
  const SiteState& site = rounds_->site_state();
  if (site.is_open) {
    send_updates(site.round + 1);
  } else {
    const Index before = site.round;
    rounds_->catch_up();
    rounds_->finish();
    model_is_stale_ = site.round > before;
  }
  merge_due(state.step);
  end_site(state);
}

Floats OuterLoop::place_to_park(LocalWorker& worker) {
  worker.parked.resize(global().size());
  return worker.parked;
}

// Null stands for the global weights.
void OuterLoop::move_into_model(LocalWorker* worker) {
  if (worker == in_model_ && !model_is_stale_) return;
  if (in_model_ != nullptr) model_->read(place_to_park(*in_model_));
  model_->write(worker != nullptr ? worker->parked : global());
  if (worker != nullptr && workers_.size() == 1) worker->parked = std::vector<float>();
  in_model_ = worker;
  model_is_stale_ = false;
}

void OuterLoop::copy_weights(const LocalWorker& worker, Floats out) {
  if (&worker == in_model_) return model_->read(out);
  std::ranges::copy(worker.parked, out.begin());
}

StepCounters& OuterLoop::swap_in(size_t worker, TrainState& state) {
  state.has_final_average = false;
  if (!rounds_) return state;
  LocalWorker& own = workers_[worker];
  if (!std::exchange(own.position.has_weights, true)) {
    rounds_->finish();
    std::ranges::copy(global(), place_to_park(own).begin());
  }
  move_into_model(&own);
  return own.position;
}

Notices OuterLoop::after_step(TrainState& state, std::span<const Index> samples, Notices own) {
  if (!rounds_) return own;
  const TraceSpan span(context_.stream, Activity::kCompute, "outer step");
  for (size_t i = 0; i < workers_.size(); ++i) workers_[i].position.samples += samples[i];
  Notices notices;
  if (is_site()) {
    notices = std::move(own);
    static_cast<StepCounters&>(state) = workers_.front().position;
  } else {
    if (!workers_.front().ranks.group.is_leader()) own.faults.clear();  // Its first rank has them.
    reports_->add(own);
  }
  if (state.step % settings_.every == 0) {
    merge_due(kAnyStep);  // Only a resume with another H leaves one.
    start_round(state.step, state.step + settings_.delay);
    if (reports_) {
      send_reports();
      delivers_at_ = state.step + settings_.delay;
    }
  }
  if (state.step == delivers_at_) deliver_reports(notices, state);
  merge_due(state.step);
  is_site() ? end_site(state) : take_final_average(notices, state);
  return notices;
}

void OuterLoop::start_round(Index step, Index merges_at) {
  for (LocalWorker& worker : workers_) {
    copy_weights(worker, worker.sender != nullptr ? worker.sender->sent : Floats());
    worker.position.merges_at = merges_at;
    worker.position.sent_samples = std::exchange(worker.position.samples, 0);
  }
  send_updates(ceil_div(step, settings_.every));
}

void OuterLoop::send_updates(Index round) {
  for (const LocalWorker& worker : workers_) {
    if (worker.sender == nullptr) continue;
    worker.sender->samples = worker.position.sent_samples;
    worker.sender->is_last = is_site() && round * settings_.every >= last_step_;
  }
  rounds_->start(round, false);
  model_is_stale_ = in_model_ == nullptr;
  ++started_rounds_;
}

void OuterLoop::merge_due(Index step) {
  for (LocalWorker& worker : workers_) {
    if (worker.position.merges_at == 0 || worker.position.merges_at > step) continue;
    if (!rounds_->finish()) return;
    const auto merge = [&](Index first, Floats values) {
      rounds_->loop()->merge(*worker.sender, first, values);
    };
    if (&worker == in_model_) {
      model_->change(merge);
    } else if (worker.sender != nullptr) {
      merge(0, worker.parked);
    }
    worker.position.merges_at = 0;
  }
}

// A store's rounds stand for good, so a site's last one is like any other.
void OuterLoop::end_site(const TrainState& state) {
  if (state.step < last_step_) return;
  merge_due(kAnyStep);
  if (stall() || rounds_->site_state().round * settings_.every >= state.step) return;
  start_round(state.step, state.step);
  merge_due(state.step);
}

// The model gets the average of an unfinished round. No other state changes, so that the run can be
// made longer with the same bits.
void OuterLoop::take_final_average(Notices& notices, TrainState& state) {
  if (state.step != last_step_ || state.step % settings_.every == 0) return;
  deliver_reports(notices, state);
  send_reports();
  model_->read(place_to_park(*in_model_));
  std::vector<std::vector<float>> kept(workers_.size());
  for (size_t i = 0; i < workers_.size() && workers_[i].sender != nullptr; ++i) {
    const LocalWorker& worker = workers_[i];
    std::vector<float> merged = worker.parked;
    if (worker.position.merges_at > 0) rounds_->loop()->merge(*worker.sender, 0, merged);
    kept[i] = std::exchange(worker.sender->sent, std::move(merged));
    worker.sender->samples = worker.position.samples;
  }
  rounds_->start(ceil_div(state.step, settings_.every), true);
  ++started_rounds_;
  rounds_->finish();
  reports_->deliver(notices, state);
  const outer::Loop::Worker* first = workers_.front().sender;
  model_->write(first != nullptr ? first->sent : ConstFloats());
  for (size_t i = 0; i < workers_.size() && workers_[i].sender != nullptr; ++i)
    workers_[i].sender->sent = std::move(kept[i]);
  in_model_ = nullptr;
  state.has_final_average = true;
}

void OuterLoop::send_reports() {
  StepCounters counters;
  for (const LocalWorker& worker : workers_) {
    counters.skipped += worker.ranks.group.is_leader() ? worker.position.skipped : 0;
    counters.skipped_in_a_row =
        std::max(counters.skipped_in_a_row, worker.position.skipped_in_a_row);
  }
  reports_->send(counters);
}

// The result of a round is the same whenever it is waited for, so a save may do that early.
void OuterLoop::deliver_reports(Notices& notices, TrainState& state) {
  rounds_->finish();
  if (std::exchange(delivers_at_, 0) > 0) reports_->deliver(notices, state);
}

Notices OuterLoop::flush_notices(TrainState& state) {
  Notices notices;
  if (!rounds_) return notices;
  deliver_reports(notices, state);
  if (!reports_) return notices;
  send_reports();
  reports_->deliver(notices, state);
  return notices;
}

bool OuterLoop::load_global_weights() {
  if (!rounds_) return true;
  const bool is_finished = rounds_->finish();
  move_into_model(nullptr);
  return is_finished;
}

Index OuterLoop::rejoin(const TrainState& state) {
  if (!is_site()) return state.step;
  const Index step = std::min(rounds_->site_state().round * settings_.every, last_step_);
  if (step <= state.step) return state.step;
  LocalWorker& worker = workers_.front();
  model_->write(global());
  std::ranges::copy(global(), place_to_park(worker).begin());
  in_model_ = nullptr;
  model_is_stale_ = false;
  worker.position.merges_at = worker.position.samples = 0;
  return step;
}

void OuterLoop::add_state(StateDict& state, const TrainState& position,
                          const std::vector<StateDict>& of_optimizers) {
  if (!rounds_) return void(std::ranges::copy(of_optimizers.front(), std::back_inserter(state)));
  outer::Loop* loop = rounds_->loop();
  model_->add_to(state, "outer/momentum", loop != nullptr ? loop->momentum() : Floats());
  if (position.has_final_average) model_->add_to(state, "outer/weights", global());
  for (size_t i = 0; i < workers_.size(); ++i) {
    LocalWorker& worker = workers_[i];
    if (!worker.position.has_weights) continue;
    const size_t first = state.size();
    if (settings_.is_sparse) {
      model_->add_to(state, "remainder", loop != nullptr ? worker.sender->remainder : Floats());
      for (StateTensor& tensor : std::span(state).subspan(first))
        tensor.if_absent = StateTensor::IfAbsent::kKeep;  // After a change of codec it is zero.
    }
    std::ranges::copy(of_optimizers[i], std::back_inserter(state));
    model_->add_to(state, "model", place_to_park(worker));
    if (worker.position.merges_at > 0)
      model_->add_to(state, "sent", loop != nullptr ? worker.sender->sent : Floats());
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
  if (!rounds_) return "";
  const outer::Rule& rule = rounds_->layout().rule();
  const std::string head =
      fmt::format("local steps: an average every {} steps, applied {} steps later", settings_.every,
                  settings_.delay);
  const std::string_view codec = rule.is_sparse() ? "sparse" : name_in(kCodecs, rule.codec);
  const auto size = [](Index count) { return format_bytes(static_cast<double>(count)); };
  if (is_site())
    return fmt::format(
        "{}; {}\n  site {} of {} in {}\n  it puts {} in each round and gets {}; the weights take "
        "{} "
        "in fp32",
        head, codec, settings_.sites.site, rule.workers, settings_.sites.store,
        size(bytes_per_round_), size(bytes_per_round_ * (rule.workers - 1)),
        size(fp32_bytes_per_round_));
  if (rule.workers == 1) return head + "\n  there is only one worker, so this saves nothing";
  return fmt::format(
      "{}; {} in {}{}\n  rank 0 sends {} a step on average{}, against {} for every step in fp32",
      head, codec, count_of(rule.workers, "worker"),
      workers_are_nodes(context_.plan) ? ", which are nodes" : "", format_bytes(bytes),
      workers_.front().ranks.group.size() > 1 ? ", with what stays in its node" : "",
      size(fp32_bytes_per_round_));
}

}  // namespace lockstep
