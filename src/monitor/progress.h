#pragma once

#include "src/monitor/metrics_log.h"

namespace lockstep {

// Shows how a run goes, on standard error: with a bar on a terminal, and in plain lines elsewhere.
class Progress {
 public:
  explicit Progress(Index total_steps);
  ~Progress() { erase_bar(); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void add(const StepReport& report, bool ends_epoch);
  void erase_bar();

 private:
  std::string loss_text(const StepReport& report) const;
  std::string rates_text(const StepReport& report) const;
  void draw_bar(const StepReport& report);

  bool on_terminal_;
  bool bar_shown_ = false;
  Index steps_taken_ = 0;
  Index total_steps_;
  double started_;
  double line_printed_;
  double bar_drawn_ = 0;
  // Since the last line.
  double loss_ = 0;
  double samples_ = 0;
  double seconds_ = 0;
  double flops_ = 0;
};

}  // namespace lockstep
