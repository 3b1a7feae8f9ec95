#include "src/monitor/run_log.h"

#include "io/output_guard.h"
#include "src/job/shared_errors.h"

namespace lockstep {

RunLog::RunLog(const Job& job, const RunFolder& folder, const SavedRun& run, const Start& start)
    : job_(job),
      folder_(folder),
      run_(run),
      first_step_(run.state.step),
      changes_settings_(start.changes_settings),
      running_{"running", start.flops_per_step, start.bytes_per_step},
      metrics_(folder / "metrics.jsonl", first_step_, folder.holds_lease()),
      progress_(start.total_steps),
      starts_(folder / "starts.json", run, job.hosts(), start.bytes_saved, start.flags,
              folder.holds_lease()) {
  take_figures();
  job.set_failure_recorder([this](const Failure& failure) { record(failure); });
}

Json RunLog::take_figures() {
  const std::lock_guard lock(figures_mutex_);
  return figures_ = summary_of(running_, run_, metrics_);
}

void RunLog::write(const Json& summary, bool is_last) {
  const std::lock_guard lock(file_mutex_);
  if (has_ended_) return;
  write_summary(folder_.path(), summary, folder_.holds_lease());
  has_ended_ = is_last;
}

void RunLog::mark_running(const std::string& held_out) {
  const io::Path list = folder_ / kHeldOut;
  const auto kind = io::OutputKind::starting_with("a list of samples", kHeldOutStart);
  if (!held_out.empty()) io::check_replaceable("--out", list, kind);
  write(take_figures(), false);
  if (changes_settings_) starts_.write_pending(folder_.holds_lease());
  if (!held_out.empty()) {
    io::replace_file(list, held_out, folder_.holds_lease());
  } else if (kind.recognizes(list)) {
    remove(list);
  }
}

void RunLog::add(const StepReport& report, double bytes_per_step) {
  running_.bytes_per_step = bytes_per_step;
  job_.while_busy([&] {
    metrics_.add(report);
    progress_.add(report, run_.state.offset == 0);
  });
}

std::pair<io::Check, io::Check> RunLog::prepare_save(std::vector<StepTimes> times) {
  metrics_.flush();
  return {[this] { metrics_.sync(); },
          [this, times = std::move(times), step = run_.state.step, figures = take_figures()] {
            starts_.write(step, times, folder_.holds_lease());
            write(figures, false);
          }};
}

void RunLog::conclude(Outcome outcome) {
  progress_.erase_bar();
  outcome.flops_per_step = running_.flops_per_step;
  outcome.bytes_per_step = running_.bytes_per_step;
  Json summary = summary_of(outcome, run_, metrics_);
  const Json earlier = run_.state.step == first_step_ ? read_summary(folder_.path()) : Json();
  const auto agrees = [&](const char* key) {
    return earlier.contains(key) && earlier[key] == summary[key];
  };
  if (agrees("weights_digest") && agrees("steps") && agrees("status")) summary.update(earlier);
  summary.erase("waiting");
  if (!outcome.stall.empty()) summary["waiting"] = outcome.stall;
  if (outcome.test)
    summary.update(
        {{"test", outcome.test->to_detailed_json()}, {"test_step", outcome.step_of_best}});
  write(summary, true);
  print_outcome(outcome, run_, folder_ / kBest);
}

void RunLog::record(const Failure& failure) {
  std::unique_lock lock(figures_mutex_);
  const Json summary = with_failure(figures_, failure, job_.hosts());
  lock.unlock();
  try {
    write(summary, true);
  } catch (
      const Error&) {  // The disk may be full, or the folder taken. The first error matters more.
  }
}

void RunLog::record_current_exception() {
  progress_.erase_bar();
  try {
    metrics_.flush();
  } catch (const Error&) {  // As above.
  }
  take_figures();
  if (job_.claim_failure()) record(current_failure());
}

}  // namespace lockstep
