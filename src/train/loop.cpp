#include "src/train/loop.h"

#include <cmath>

#include "ops/base/clock.h"
#include "src/job/together.h"
#include "src/monitor/summary.h"
#include "src/monitor/trace_report.h"
#include "src/train/carried_state.h"
#include "src/train/resume.h"

namespace lockstep {
namespace {

constexpr Index kMostSkippedInARow = 5;

}  // namespace

Run::Run(World& world, const TrainSettings& settings, Setup& setup, const StopConditions& watch)
    : world_(world),
      settings_(settings),
      setup_(setup),
      position_(setup.run().position),
      total_steps_(total_steps(settings.epochs, settings.steps, settings.batch,
                               setup.run().train_samples, position_)),
      watch_(watch) {
  by_leader(world, [&] {
    metrics_ = std::make_unique<MetricsLog>(setup.folder() / "metrics.jsonl", position_.step);
    progress_ = std::make_unique<Progress>(position_.step, total_steps_);
  });
  saver_ = std::make_unique<Saver>(world, settings, setup, metrics_.get());
}

bool Run::out_of_patience() const {
  return settings_.patience > 0 && position_.validations_since_best >= settings_.patience;
}

bool Run::finished() const { return position_.step >= total_steps_ || out_of_patience(); }

bool Run::paused() const {
  return settings_.stop_after >= 0 && position_.step >= settings_.stop_after;
}

double Run::flops_of_step(Index offset) const {
  const Index samples = std::min(settings_.batch, setup_.run().train_samples - offset);
  return setup_.replica().model.flops_per_sample() * static_cast<double>(samples);
}

ExitStatus Run::train() {
  const std::string folder = settings_.output.folder.string();
  const Index first_step = position_.step;
  setup_.print_summary();
  if (finished()) {
    say(world_, fmt::format("the run in {} is already finished.", folder));
  } else if (setup_.resumed() && paused()) {
    say(world_,
        fmt::format("the run in {} has already reached --stop-after. Leave that out to go on.",
                    folder));
  } else if (setup_.resumed()) {
    say(world_, fmt::format("resuming the run in {} from step {}.", folder, first_step));
  } else if (paused()) {
    saver_->save();
  }
  while (!finished() && !paused() && !stopped_) {
    const Index step = position_.step + 1;
    try {
      take_step();
    } catch (const TimedOut& error) {
      throw TimedOut(fmt::format("at step {} {}", step, error.what()));
    }
  }
  saver_->wait();
  conclude(position_.step > first_step);
  if (Trace* trace = setup_.trace()) report_trace(world_, *trace, settings_.output.trace);
  return stopped_ ? ExitStatus::kStopped : ExitStatus::kDone;
}

unsigned Run::requests() {
  if (world_.is_leader()) saver_->check();
  const bool overdue =
      world_.is_leader() && saver_->seconds_since_save() > settings_.output.checkpoint_interval;
  return (overdue ? kSaveRequest : kNoRequest) |
         (watch_.must_stop(saver_->longest_save()) ? kStopRequest : kNoRequest);
}

void Run::take_step() {
  Stepper& stepper = setup_.stepper();
  StepReport report{.epoch = position_.epochs_done + 1, .flops = flops_of_step(position_.offset)};
  report.rate = settings_.schedule.rate(settings_.optimizer.rate.value_or(0), position_.step,
                                        total_steps_, report.epoch);
  const double started = now();
  const Index sent_before = stepper.bytes_sent();
  const StepResult result = stepper.step(position_, report.rate, requests());
  stopped_ = (result.requests & kStopRequest) != 0 && !paused();
  report.step = position_.step;
  report.seconds = now() - started;
  report.bytes_sent = stepper.bytes_sent() - sent_before;
  report.skipped = result.bad_shard >= 0;
  report.train = Scores::of(setup_.data().task, result.totals, result.samples);
  if (report.skipped && !result.rescaled) handle_skipped_step(result);

  current_valid_.reset();
  if (setup_.data().valid && (is_due(settings_.valid_every) || finished()))
    current_valid_ = validate();
  if (finished()) stopped_ = false;
  report.valid = current_valid_;
  if (world_.is_leader()) {
    metrics_->add(report);
    progress_->add(report, position_.offset == 0);
  }
  const bool wanted =
      is_due(settings_.output.checkpoint_every) || (result.requests & kSaveRequest) != 0;
  // A step that was skipped may follow one that went astray, so keep the checkpoints from before.
  if ((wanted && !report.skipped) || position_.is_best() || finished() || paused() || stopped_)
    saver_->save();
}

bool Run::is_due(Index every) const {
  return every > 0 ? position_.step % every == 0 : position_.offset == 0;
}

void Run::handle_skipped_step(const StepResult& result) {
  if (world_.is_leader()) progress_->erase_bar();
  const std::string fault =
      fmt::format("at step {}, {} on {} is not finite", position_.step, result.bad_place,
                  rank_name(world_, result.bad_shard % world_.size()));
  if (position_.skipped_in_a_row == 1 || first_fault_.empty()) first_fault_ = fault;
  if (position_.skipped_in_a_row < kMostSkippedInARow && !finished())
    return note(world_, fault + ". The step was skipped.");
  saver_->wait();
  throw SharedError(ExitStatus::kFailed,
                    fmt::format("training diverged: {}, and no step has stood since. Lower --lr, "
                                "or use --clip-norm or --warmup.",
                                first_fault_));
}

Scores Run::score(const Dataset& data) {
  const TraceSpan span(setup_.trace(), Activity::kOther, "validation");
  // Its layers would blur the figures of a step.
  Stream& stream = *setup_.replica().stream;
  stream.trace = nullptr;
  Scores scores = evaluate(world_, setup_.replica(), data, setup_.run().evaluation_block);
  stream.trace = setup_.trace();
  return scores;
}

Scores Run::validate() {
  Scores scores = score(*setup_.data().valid);
  if (std::isfinite(scores.loss) &&
      (position_.best_step == 0 || scores.loss < position_.best_loss)) {
    position_.best_step = position_.step;
    position_.best_loss = scores.loss;
    position_.validations_since_best = 0;
  } else {
    ++position_.validations_since_best;
  }
  return scores;
}

void Run::conclude(bool took_steps) {
  const TrainData& data = setup_.data();
  Outcome outcome{.status = finished() ? "finished"
                            : stopped_ ? "stopped"
                                       : "paused",
                  .stopped_early = out_of_patience(),
                  .flops_per_step = flops_of_step(0),
                  .valid = current_valid_};
  if (data.valid && !outcome.valid && !stopped_) outcome.valid = score(*data.valid);
  if (data.test && finished()) outcome.test = score(*data.test);
  outcome.weights_digest = saver_->weights_digest();
  by_leader(world_, [&] {
    progress_->erase_bar();
    setup_.folder().lease().check();
    write_summary(setup_.folder() / "summary.json", outcome, setup_.run(), *metrics_, took_steps);
    print_outcome(outcome, position_.step);
  });
}

}  // namespace lockstep
