#pragma once

#include <mutex>

#include "src/checkpoint/run_folder.h"
#include "src/job/job.h"
#include "src/monitor/progress.h"
#include "src/monitor/starts.h"
#include "src/monitor/summary.h"

namespace lockstep {

// All that the leader records of a run beside its checkpoints: the metrics, the progress lines, the
// list of starts and the summary. Nothing is written once another job has the folder.
class RunLog {
 public:
  struct Start {
    Index total_steps;
    double flops_per_step;
    double bytes_per_step;  // An estimate, until a step has been taken.
    double bytes_saved;     // In each step, by the codec or by local steps.
    StartsLog::Recalled flags;
    bool changes_settings;  // From those of the checkpoint that it resumes.
  };

  RunLog(const Job& job, const RunFolder& folder, const SavedRun& run, const Start& start);
  ~RunLog() { job_.set_failure_recorder({}); }
  RunLog(const RunLog&) = delete;
  RunLog& operator=(const RunLog&) = delete;

  // `held_out` is the list of such samples, if there are any.
  void mark_running(const std::string& held_out);
  // `bytes_per_step` is the mean, as it is now known.
  void add(const StepReport& report, double bytes_per_step);
  void erase_bar() { progress_.erase_bar(); }

  // Returns what the saver's thread calls before and after it commits a checkpoint of this step.
  std::pair<io::Check, io::Check> prepare_save(std::vector<StepTimes> times);

  // If this start took no step, the figures of the last one that did are kept.
  void conclude(Outcome outcome);
  void record_current_exception();

 private:
  Json take_figures();
  void write(const Json& summary, bool is_last);
  void record(const Failure& failure);

  const Job& job_;
  const RunFolder& folder_;
  const SavedRun& run_;
  Index first_step_;
  bool changes_settings_;
  Outcome running_;
  MetricsLog metrics_;
  Progress progress_;
  StartsLog starts_;
  // The threads of the saver and of the heartbeat write the summary too.
  std::mutex figures_mutex_;
  Json figures_;  // As of the last save.
  std::mutex file_mutex_;
  bool has_ended_ = false;
};

}  // namespace lockstep
