#include "src/train/loop.h"

#include <cmath>

#include "ops/base/trace.h"
#include "src/checkpoint/worker_parts.h"
#include "src/infer/evaluation.h"
#include "src/job/shared_errors.h"
#include "src/monitor/summary.h"
#include "src/train/resume.h"

namespace lockstep {
namespace {

constexpr Index kMostSkippedInARow = 5;

}  // namespace

TrainLoop::TrainLoop(const Job& job, const TrainSettings& settings, const TrainData& data,
                     SavedRun& run, Replica& replica, Trainer& trainer, const OutFolder* folder,
                     SaveOptions saving)
    : job_(job),
      settings_(settings),
      data_(data),
      run_(run),
      state_(run.state),
      replica_(replica),
      trainer_(trainer),
      total_steps_(
          total_steps(settings.epochs, settings.steps, settings.batch, run.train_samples, state_)),
      folder_(folder),
      saver_(job, folder, replica.device, *replica.stream, std::move(saving)) {
  run_on_leader(job, [&] {
    metrics_ = std::make_unique<MetricsLog>(*folder / "metrics.jsonl", state_.step);
    progress_ = std::make_unique<Progress>(state_.step, total_steps_);
    starts_ = std::make_unique<StartsLog>(*folder / "starts.json", run, job.hosts(),
                                          trainer.fp32_bytes_per_step() - trainer.bytes_per_step(),
                                          settings.recalled);
    job.set_failure_recorder(failure_recorder());
  });
}

bool TrainLoop::out_of_patience() const {
  return settings_.patience > 0 && state_.validations_since_best >= settings_.patience;
}

bool TrainLoop::finished() const { return state_.step >= total_steps_ || out_of_patience(); }

bool TrainLoop::paused() const {
  return settings_.stop_after >= 0 && state_.step >= settings_.stop_after;
}

double TrainLoop::flops_of_step(Index offset) const {
  const Index samples = std::min(settings_.batch, run_.train_samples - offset);
  return replica_.model.flops_per_sample() * static_cast<double>(samples);
}

ExitStatus TrainLoop::run(StopConditions stop, bool resumes) {
  const std::string folder = settings_.output.folder.string();
  const Index first_step = state_.step;
  if (finished()) {
    say(job_, fmt::format("the run in {} is already finished.", folder));
  } else if (resumes && paused()) {
    say(job_,
        fmt::format("the run in {} has already reached --stop-after. Leave that out to go on.",
                    folder));
  } else if (resumes) {
    say(job_, fmt::format("resuming the run in {} from step {}.", folder, first_step));
  }
  try {
    // A run that depends on the file of --init saves at once, before that can change.
    bool depends_on_init = saver_.copies_from_file();
    job_.broadcast(depends_on_init);
    if (!resumes && (paused() || depends_on_init)) save();
    take_steps(stop);
    saver_.wait();
    conclude(state_.step > first_step);
  } catch (const std::exception&) {
    if (job_.is_leader()) record_own_failure();
    throw;
  }
  job_.set_failure_recorder({});
  return stopped_ ? ExitStatus::kStopped : ExitStatus::kDone;
}

void TrainLoop::take_steps(StopConditions& stop) {
  while (!finished() && !paused() && !stopped_) {
    const Index step = state_.step + 1;
    try {
      take_step(requests(stop));
    } catch (const TimedOut& error) {
      throw TimedOut(fmt::format("at step {} {}", step, error.what()));
    }
  }
}

std::function<void(const Failure&)> TrainLoop::failure_recorder() const {
  return [this, write = prepare_failure_summary(*folder_ / "summary.json", flops_of_step(0), run_,
                                                *metrics_, job_.hosts())](const Failure& failure) {
    try {
      folder_->lease().check();
      write(failure);
    } catch (
        const Error&) {  // The disk may be full, or the folder taken. The first error matters more.
    }
  };
}

void TrainLoop::record_own_failure() const {
  try {
    folder_->lease().check();
    metrics_->flush();
  } catch (const Error&) {  // As above.
  }
  if (job_.claim_failure()) failure_recorder()(current_failure());
}

void TrainLoop::check_data() const {
  run_and_share_errors(job_, [&] {
    for (const io::Array* array : data_.arrays()) array->check_unchanged();
  });
}

unsigned TrainLoop::requests(StopConditions& stop) {
  if (job_.is_leader()) saver_.check();
  const bool overdue =
      job_.is_leader() && saver_.seconds_since_save() > settings_.output.checkpoint_interval;
  // On a network file system, asking for a file's time is too slow for every step.
  const bool looks = now() - data_checked_at_ > 1;
  if (looks) data_checked_at_ = now();
  const bool touched = looks && std::ranges::any_of(data_.arrays(), &io::Array::was_touched);
  return (overdue ? kSaveRequest : kNoRequest) | (touched ? kCheckDataRequest : kNoRequest) |
         (stop.must_stop(saver_.longest_save() + longest_parts_,
                         trainer_.outer_loop().max_request_delay())
              ? kStopRequest
              : kNoRequest);
}

void TrainLoop::take_step(unsigned requests) {
  StepReport report{.epoch = state_.epochs_done + 1, .flops = flops_of_step(state_.offset)};
  report.rate = settings_.schedule.rate(settings_.optimizer.rate.value_or(0), state_.step,
                                        total_steps_, report.epoch);
  const double started = now();
  const StepResult result =
      trainer_.step(state_, report.rate, requests, state_.step + 1 == total_steps_);
  stopped_ = (result.notices.requests & kStopRequest) != 0 && !paused();
  report.step = state_.step;
  report.seconds = now() - started;
  report.bytes_sent = result.bytes_sent;
  report.gradient_norm = result.gradient_norm;
  report.skipped = result.is_skipped;
  report.train = Scores::of(data_.task, result.totals, result.predictions);
  if (!result.notices.faults.empty() || (result.notices.requests & kCheckDataRequest) != 0)
    check_data();
  for (const Fault& fault : result.notices.faults) handle_fault(fault, report);

  current_valid_.reset();
  if (data_.valid && (is_due(settings_.valid_every) || finished())) current_valid_ = validate();
  if (finished()) stopped_ = false;
  report.valid = current_valid_;
  if (job_.is_leader()) {
    metrics_->add(report);
    progress_->add(report, state_.offset == 0);
  }
  const bool wanted =
      is_due(settings_.output.checkpoint_every) || (result.notices.requests & kSaveRequest) != 0;
  // A step that was skipped may follow one that went astray, so keep the checkpoints from before.
  if ((wanted && result.notices.faults.empty()) || state_.is_best() || finished() || paused() ||
      stopped_)
    save();
}

bool TrainLoop::is_due(Index every) const {
  return every > 0 ? state_.step % every == 0 : state_.offset == 0;
}

void TrainLoop::handle_fault(const Fault& fault, const StepReport& report) {
  if (job_.is_leader()) progress_->erase_bar();
  const std::string text = fmt::format("at step {}, {} on {} is not finite", fault.step,
                                       fault.tensor, rank_name(job_, fault.rank));
  if (fault.in_a_row == 1 || first_fault_.empty()) first_fault_ = text;
  if (fault.in_a_row < kMostSkippedInARow && fault.step < total_steps_)
    return note(job_, text + ". The step was skipped.");
  if (job_.is_leader()) metrics_->add(report);
  saver_.wait();
  throw SharedError(ExitStatus::kFailed,
                    fmt::format("training diverged: {}, and no step has stood since. Lower --lr, "
                                "or use --clip-norm or --warmup.",
                                first_fault_));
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

Scores TrainLoop::validate() {
  Scores scores = score(*data_.valid);
  if (std::isfinite(scores.loss) && (state_.best_step == 0 || scores.loss < state_.best_loss)) {
    state_.best_step = state_.step;
    state_.best_loss = scores.loss;
    state_.validations_since_best = 0;
  } else {
    ++state_.validations_since_best;
  }
  return scores;
}

// A checkpoint must never list a part that is not on disk, so training waits for these.
void TrainLoop::save_workers() {
  const std::vector<WorkerState> states = trainer_.outer_loop().worker_states();
  if (states.empty()) return;
  saver_.wait();
  const double started = now();
  run_.part_digests = save_parts(job_, states, count_workers(run_.plan, settings_.exchange.local),
                                 trainer_.state_dict(state_), *replica_.stream,
                                 settings_.output.folder, state_.step);
  longest_parts_ = std::max(longest_parts_, now() - started);
  std::vector<Index> kept;
  if (job_.is_leader()) kept = folder_->steps_kept_at(state_.step);
  job_.broadcast(kept);
  kept.push_back(state_.best_step);
  if (job_.neighbours().front() == job_.rank())
    remove_old_parts(settings_.output.folder, state_.step, kept);
}

void TrainLoop::save() {
  trainer_.outer_loop().load_global_weights();
  check_data();
  save_workers();
  const std::vector<StepTimes> times = job_.all_gather(trainer_.times());
  run_on_leader(job_, [&] {
    metrics_->flush();
    job_.set_failure_recorder(failure_recorder());
  });
  saver_.save(
      state_of_worker(trainer_.state_dict(state_), StateTensor::kAll), run_,
      [this] { metrics_->sync(); },
      [this, times, step = state_.step] {
        starts_->write(step, times, [this] { folder_->lease().check(); });
      });
}

void TrainLoop::conclude(bool took_steps) {
  Outcome outcome{.status = finished() ? "finished"
                            : stopped_ ? "stopped"
                                       : "paused",
                  .stopped_early = out_of_patience(),
                  .flops_per_step = flops_of_step(0),
                  .valid = current_valid_};
  trainer_.outer_loop().load_global_weights();
  if (trainer_.outer_loop().max_request_delay() > 0)
    outcome.bytes_per_step = std::llround(trainer_.bytes_per_step());
  if (data_.valid && !outcome.valid && !stopped_) outcome.valid = score(*data_.valid);
  if (data_.test && finished()) outcome.test = score(*data_.test);
  check_data();
  const StateDict weights = replica_.model.parameters().state_dict();
  const std::vector<std::string> digests =
      job_.all_gather(replica_digest(weights, *replica_.stream));
  run_on_leader(job_, [&] {
    progress_->erase_bar();
    check_replicas(job_, digests, state_.step);
    outcome.weights_digest = saver_.weights_digest(weights);
    folder_->lease().check();
    // With nothing to rank them by, a fine-tuning's last weights count as its best.
    if (finished() && !data_.valid && state_.best_step == 0 && run_.task.pretrained)
      folder_->publish(*folder_ / "latest.h5", true);
    write_summary(*folder_ / "summary.json", outcome, run_, *metrics_, took_steps);
    print_outcome(outcome, state_.step);
  });
}

}  // namespace lockstep
