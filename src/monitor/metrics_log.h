#pragma once

#include <optional>

#include "io/file.h"
#include "src/monitor/scores.h"
#include "src/monitor/tensorboard.h"

namespace lockstep {

struct StepReport {
  Index step = 0;
  Index epoch = 0;  // Counts from 1.
  double rate = 0;
  double seconds = 0;  // How long the step took.
  double flops = 0;    // Of all ranks together.
  Index bytes_sent = 0;
  std::optional<double> gradient_norm;
  bool skipped = false;
  Scores train;
  std::optional<Scores> valid;
};

// metrics.jsonl: one line for each step. The same numbers go to TensorBoard.
class MetricsLog {
 public:
  // Drops the lines of steps after `steps_done`, which the run is about to take again.
  // `may_write` is called before each write, and throws if the folder is no longer this job's.
  MetricsLog(const io::Path& path, Index steps_done, io::Check may_write);

  void add(const StepReport& report);
  // Call both before a checkpoint is written, so that the log is never behind one. Any thread may
  // sync.
  void flush();
  void sync() const;

  double seconds() const;         // Spent in training, over all starts of the run.
  double median_step_ms() const;  // Of the latest steps.

 private:
  Index read_kept_lines(Index steps_done);
  void remember(double step_ms);

  io::Path path_;
  io::Check may_write_;
  TensorBoardLog tensorboard_;
  double started_ = 0;
  double flushed_ = 0;
  std::vector<double> recent_ms_;
  size_t remembered_ = 0;
  std::string pending_;
  std::optional<io::Descriptor> file_;
};

}  // namespace lockstep
