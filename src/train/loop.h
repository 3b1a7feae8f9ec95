#pragma once

#include "src/checkpoint/saver.h"
#include "src/job/stop_conditions.h"
#include "src/monitor/progress.h"

namespace lockstep {

// The training loop: steps, with validation and checkpoints between them.
class Run {
 public:
  Run(World& world, const TrainSettings& settings, Setup& setup, const StopConditions& watch);

  ExitStatus train();

 private:
  bool out_of_patience() const;
  bool finished() const;
  bool paused() const;
  // Of a batch that starts at this offset in its epoch.
  double flops_of_step(Index offset) const;

  void take_step();
  void handle_skipped_step(const StepResult& result);
  Scores validate();
  Scores score(const Dataset& data);
  bool is_due(Index every) const;
  unsigned requests();
  void conclude(bool took_steps);

  World& world_;
  const TrainSettings& settings_;
  Setup& setup_;
  TrainState& position_;
  Index total_steps_;
  StopConditions watch_;
  bool stopped_ = false;
  std::string first_fault_;              // Of the skipped steps in a row.
  std::optional<Scores> current_valid_;  // Of the weights as they are now.
  // On the leader.
  std::unique_ptr<MetricsLog> metrics_;
  std::unique_ptr<Progress> progress_;

  std::unique_ptr<Saver> saver_;
};

}  // namespace lockstep
