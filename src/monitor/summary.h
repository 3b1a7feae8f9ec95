#pragma once

#include "src/checkpoint/saved_run.h"
#include "src/job/failure.h"
#include "src/monitor/metrics_log.h"

namespace lockstep {

// How a start of `train` ended.
struct Outcome {
  std::string status;
  bool stopped_early = false;
  std::string weights_digest;
  double flops_per_step = 0;  // With a full batch, on all ranks together.
  std::optional<Scores> valid;
  std::optional<Scores> test;
  std::optional<Index> bytes_per_step;  // The mean, where the last step's would mislead.
};

// Writes summary.json. If this start took no step, the figures of the last one that did are kept.
void write_summary(const io::Path& path, const Outcome& outcome, const SavedRun& run,
                   const MetricsLog& metrics, bool took_steps);

// Returns what writes the summary of a failure, with the run's figures as they are now. Any thread
// may call that later.
std::function<void(const Failure&)> prepare_failure_summary(io::Path path, double flops_per_step,
                                                            const SavedRun& run,
                                                            const MetricsLog& metrics,
                                                            std::vector<std::string> hosts);

// On standard output.
void print_outcome(const Outcome& outcome, Index steps);

}  // namespace lockstep
