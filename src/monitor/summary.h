#pragma once

#include "src/checkpoint/saved_run.h"
#include "src/job/failure.h"
#include "src/monitor/metrics_log.h"
#include "src/monitor/run_files.h"

// The contents of summary.json.
namespace lockstep {

// How a start of `train` stands, or how it ended.
struct Outcome {
  std::string status;
  double flops_per_step = 0;  // With a full batch, on all ranks together.
  double bytes_per_step = 0;
  bool stopped_early = false;
  std::optional<std::string> weights_digest;
  std::optional<Scores> valid;
  std::optional<Scores> test;  // Of best.h5.
  Index step_of_best = 0;
  std::string stall;  // Why a site has stopped.
};

Json summary_of(const Outcome& outcome, const SavedRun& run, const MetricsLog& metrics);
// `hosts` has that of each rank.
Json with_failure(Json summary, const Failure& failure, const std::vector<std::string>& hosts = {});

Json read_summary(const io::Path& folder);  // An empty object if it is missing or damaged.
void write_summary(const io::Path& folder, const Json& summary, const io::Check& last_check);

// On standard output.
void print_outcome(const Outcome& outcome, const SavedRun& run, const io::Path& best);

}  // namespace lockstep
