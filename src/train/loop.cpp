#include "src/train/loop.h"

#include <cmath>

#include "ops/base/trace.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/replica_check.h"
#include "src/checkpoint/restore.h"
#include "src/checkpoint/saved_json.h"
#include "src/infer/evaluation.h"
#include "src/train/resume.h"

namespace lockstep {
namespace {

constexpr Index kMostSkippedInARow = 5;

}  // namespace

TrainLoop::TrainLoop(const Job& job, const TrainSettings& settings, const TrainData& data,
                     SavedRun& run, Replica& replica, Trainer& trainer, const StartingPoint& start,
                     SaveOptions saving)
    : job_(job),
      settings_(settings),
      data_(data),
      run_(run),
      state_(run.state),
      replica_(replica),
      trainer_(trainer),
      folder_(start.folder.get()),
      saver_(job, folder_, *start.parts, replica.device, *replica.stream, std::move(saving)),
      total_steps_(
          total_steps(settings.epochs, settings.steps, settings.batch, run.train_samples, state_)) {
  run_on_leader(job, [&] {
    const double bytes = trainer.bytes_per_step();
    log_ = std::make_unique<RunLog>(
        job, *folder_, run,
        RunLog::Start{total_steps_, flops_of_step(0), bytes, trainer.fp32_bytes_per_step() - bytes,
                      settings.recalled,
                      start.saved && (start.saved->settings != run.settings ||
                                      start.saved->digests != run.digests)});
  });
}

ExitStatus TrainLoop::run(StopConditions& stop, bool resumes) {
  try {
    begin(resumes);
    while (goes_on()) {
      const Index step = state_.step + 1;
      try {
        take_step(requests(stop));
        save_if_due();
        rejoin();
      } catch (const TimedOut& error) {
        throw TimedOut(fmt::format("at step {} {}", step, error.what()));
      }
    }
    if (const std::optional<Error> stall = trainer_.outer_loop().stall();
        stall && stall->status() != ExitStatus::kStopped)
      throw SharedError(stall->status(),
                        fmt::format("{} Step {} is saved.", stall->what(), state_.step));
    saver_.wait();
    conclude();
  } catch (const std::exception& error) {
    try {  // All ranks are here, so they can complete a save of the steps before.
      if (dynamic_cast<const SharedError*>(&error) != nullptr) saver_.wait();
    } catch (const SharedError&) {  // The first error matters more.
    }
    if (log_) log_->record_current_exception();
    throw;
  }
  return finished() || paused() ? ExitStatus::kDone : ExitStatus::kStopped;
}

void TrainLoop::begin(bool resumes) {
  const std::string folder = settings_.output.folder.string();
  const bool was_open = run_.site.is_open;
  trainer_.outer_loop().resume(state_);
  const bool owed_validation = state_.owes_validation && data_.valid;
  validate_if_owed();
  if (owed_validation || is_stalled() || (was_open && !goes_on())) save();
  rejoin();
  if (is_stalled()) return;
  if (finished()) return say(job_, fmt::format("the run in {} is already finished.", folder));
  if (resumes && paused())
    return say(job_, fmt::format(
                         "the run in {} has already reached --stop-after. Leave that out to go on.",
                         folder));
  run_on_leader(job_, [&] { log_->mark_running(data_.held_out); });
  if (resumes)
    return say(job_, fmt::format("resuming the run in {} from step {}.", folder, state_.step));
  if (data_.task.pretrained && data_.valid && !settings_.replace_last)
    say(job_, "before the first step: valid " + score(*data_.valid).describe());
  // A run that depends on the file of --init saves at once, before that can change.
  bool depends_on_init = saver_.copies_from_file();
  job_.broadcast(depends_on_init);
  if (paused() || depends_on_init) save();
}

unsigned TrainLoop::requests(StopConditions& stop) {
  saver_.poll();
  const bool overdue =
      job_.is_leader() && saver_.seconds_since_save() > settings_.output.checkpoint_interval;
  bool touched = false;
  // On a network file system, asking for a file's time is too slow for every step.
  if (now() - data_checked_at_ > 1) {
    job_.while_busy(
        [&] { touched = std::ranges::any_of(data_.arrays(), &io::Array::was_touched); });
    data_checked_at_ = now();
  }
  const bool must_stop =
      stop.must_stop(saver_.longest_save(), trainer_.outer_loop().max_request_delay());
  return (overdue ? kSaveRequest : kNoRequest) | (touched ? kCheckDataRequest : kNoRequest) |
         (must_stop ? kStopRequest : kNoRequest);
}

void TrainLoop::take_step(unsigned requests) {
  StepReport report{.epoch = state_.epochs_done + 1, .flops = flops_of_step(state_.offset)};
  report.rate = settings_.schedule.rate(settings_.optimizer.rate.value_or(0), state_.step,
                                        total_steps_, report.epoch);
  const double started = now();
  const StepResult result = trainer_.step(state_, report.rate, requests);
  try {
    if ((result.notices.requests & kDropRequest) != 0)
      run_and_share_errors(job_, [&] {
        if (const std::optional<Error>& error = trainer_.read_error()) throw Error(*error);
      });
  } catch (const SharedError& error) {
    save_and_throw(error);
  }
  report.step = state_.step;
  report.seconds = now() - started;
  report.bytes_sent = result.bytes_sent;
  report.gradient_norm = result.gradient_norm;
  report.skipped = result.is_skipped;
  report.train = Scores::of(data_.task, result.totals, result.predictions);
  act_on(result.notices, &report);
  current_valid_.reset();
  state_.owes_validation = data_.valid && (is_due(settings_.valid_every) || is_at_end());
  try {
    validate_if_owed();
  } catch (const SharedError& error) {
    if (error.status() != ExitStatus::kBadInput) throw;
    if (log_) log_->add(report, trainer_.measured_bytes_per_step());
    save_and_throw(error);
  }
  report.valid = current_valid_;
  if (log_) log_->add(report, trainer_.measured_bytes_per_step());
}

// If training has diverged, `unlogged` is the last line of its metrics.
void TrainLoop::act_on(const Notices& notices, const StepReport* unlogged) {
  stop_requested_ |= (notices.requests & kStopRequest) != 0;
  if ((notices.requests & kSaveRequest) != 0 && !save_due_since_) save_due_since_ = state_.step;
  if (!notices.faults.empty() || (notices.requests & kCheckDataRequest) != 0) check_data();
  for (const Fault& fault : notices.faults) {
    if (log_) log_->erase_bar();
    const std::string text = fmt::format("at step {}, {} on {} is not finite", fault.step,
                                         fault.tensor, rank_name(job_, fault.rank));
    if (fault.count >= fault.in_a_row || first_fault_.empty()) first_fault_ = text;
    if (fault.in_a_row < kMostSkippedInARow && fault.last_step < total_steps_) {
      note(job_, fmt::format("{}. The step was skipped{}.", text,
                             fault.count > 1 ? fmt::format(", and {} more up to step {}",
                                                           fault.count - 1, fault.last_step)
                                             : ""));
      continue;
    }
    if (log_ && unlogged != nullptr) log_->add(*unlogged, trainer_.measured_bytes_per_step());
    trainer_.outer_loop().tell_of_divergence(state_.step);
    throw SharedError(ExitStatus::kFailed,
                      fmt::format("training diverged: {}, and every step since was skipped. Lower "
                                  "--lr, or use --clip-norm or --warmup.",
                                  first_fault_));
  }
}

void TrainLoop::validate_if_owed() {
  if (state_.owes_validation && data_.valid && trainer_.outer_loop().load_global_weights())
    current_valid_ = validate();
}

// A site that the others have gone on without takes up the run where they are.
void TrainLoop::rejoin() {
  const Index from = state_.step;
  if (!trainer_.skip_missed_steps(state_)) return;
  if (log_) log_->erase_bar();
  note(job_, fmt::format("this site was left behind at step {}, and has caught up with step {}.",
                         from, state_.step));
  current_valid_.reset();
  state_.owes_validation = data_.valid && is_at_end();
  validate_if_owed();
  if (!goes_on()) save();
}

void TrainLoop::save_if_due() {
  if (is_due(settings_.output.checkpoint_every) && !save_due_since_) save_due_since_ = state_.step;
  const auto cannot_wait = [&] { return state_.is_best() || !goes_on(); };
  if (!save_due_since_ && !cannot_wait()) return;
  act_on(trainer_.outer_loop().flush_notices(state_), nullptr);
  // A skipped step may follow one that went astray, so a save waits a little for a sound one.
  if (cannot_wait() || state_.skipped_in_a_row == 0 ||
      state_.step >= save_due_since_.value_or(0) + kMostSkippedInARow)
    save();
}

void TrainLoop::save() {
  save_due_since_.reset();
  const StateDict state = trainer_.state_dict(state_);
  run_.site = trainer_.outer_loop().site_state();
  check_data();
  std::vector<StepTimes> times = job_.all_gather(trainer_.times());
  std::pair<io::Check, io::Check> around;
  run_on_leader(job_, [&] { around = log_->prepare_save(std::move(times)); });
  saver_.save(state, trainer_.outer_loop().worker_states(), run_, around.first, around.second);
}

void TrainLoop::save_and_throw(const SharedError& error) {
  act_on(trainer_.outer_loop().flush_notices(state_), nullptr);
  save();
  throw SharedError(error.status(), fmt::format("{} Step {} is saved.", error.what(), state_.step));
}

Scores TrainLoop::validate() {
  Scores scores = score(*data_.valid);
  state_.owes_validation = false;
  if (std::isfinite(scores.loss) && (state_.best_step == 0 || scores.loss < state_.best_loss)) {
    state_.best_step = state_.step;
    state_.best_loss = scores.loss;
    state_.validations_since_best = 0;
  } else {
    ++state_.validations_since_best;
  }
  return scores;
}

Scores TrainLoop::score(const Dataset& data) {
  const TraceSpan span(replica_.device.trace, Activity::kOther, "validation");
  trainer_.outer_loop().load_global_weights();
  // Validation's layers are not traced, since they would blur the figures of a step.
  Stream& stream = *replica_.stream;
  stream.trace = nullptr;
  Scores scores = evaluate(job_, replica_, data, run_.evaluation_block);
  stream.trace = replica_.device.trace;
  return scores;
}

void TrainLoop::check_data() const {
  run_and_share_errors(job_, [&] {
    for (const io::Array* array : data_.arrays()) array->check_unchanged();
  });
}

void TrainLoop::conclude() {
  Outcome outcome{.status = finished() ? "finished"
                            : paused() ? "paused"
                                       : "stopped",
                  .stopped_early = out_of_patience(),
                  .valid = current_valid_};
  if (const std::optional<Error> stall = trainer_.outer_loop().stall())
    outcome.stall = stall->what();
  if (data_.valid && !outcome.valid && (finished() || paused()))
    outcome.valid = score(*data_.valid);
  trainer_.outer_loop().load_global_weights();
  const StateDict weights = replica_.model.parameters().state_dict();
  check_replicas(job_, weights, *replica_.stream, state_.step);
  outcome.weights_digest = saver_.weights_digest(weights);
  take_best(outcome);
  if (data_.test && finished()) outcome.test = score(*data_.test);
  check_data();
  run_on_leader(job_, [&] { log_->conclude(outcome); });
}

// Finds the step of best.h5. If there is a test to come, it also loads those weights.
void TrainLoop::take_best(Outcome& outcome) {
  outcome.step_of_best = state_.step;
  if (state_.stands_as_best()) return;
  const io::Path path = settings_.output.folder / kBest;
  run_on_leader(job_, [&] {
    outcome.step_of_best =
        json_in(open_checkpoint(path, io::ReadMode::kIndex), "position").at("step");
  });
  if (!data_.test || !finished()) return;
  const io::Checkpoint best = open_shared_model(job_, path);
  Parameters& parameters = replica_.model.parameters();
  job_.while_busy([&] { restore(job_, best, parameters.state_dict(), *replica_.stream); });
  parameters.refresh_working_copy(*replica_.stream);
}

bool TrainLoop::out_of_patience() const {
  return settings_.patience > 0 && state_.validations_since_best >= settings_.patience;
}

bool TrainLoop::is_at_end() const { return state_.step >= total_steps_ || out_of_patience(); }

bool TrainLoop::paused() const {
  return settings_.stop_after >= 0 && state_.step >= settings_.stop_after && !is_stalled();
}

double TrainLoop::flops_of_step(Index offset) const {
  const Index samples = std::min(settings_.batch, run_.train_samples - offset);
  return replica_.model.flops_per_sample() * data_.task.filled_share * static_cast<double>(samples);
}

bool TrainLoop::is_due(Index every) const {
  return every > 0 ? state_.step % every == 0 : state_.offset == 0;
}

}  // namespace lockstep
