#pragma once

#include "src/checkpoint/saver.h"
#include "src/data/training/train_data.h"
#include "src/job/stop_conditions.h"
#include "src/monitor/progress.h"
#include "src/monitor/starts.h"
#include "src/train/trainer.h"

namespace lockstep {

// Takes steps, with validation and checkpoints between them, until the run ends or must stop.
class TrainLoop {
 public:
  // Only the leader has a folder.
  TrainLoop(const Job& job, const TrainSettings& settings, const TrainData& data, SavedRun& run,
            Replica& replica, Trainer& trainer, const OutFolder* folder, SaveOptions saving);
  ~TrainLoop() { job_.set_failure_recorder({}); }
  TrainLoop(const TrainLoop&) = delete;
  TrainLoop& operator=(const TrainLoop&) = delete;

  ExitStatus run(StopConditions stop, bool resumes);

 private:
  bool out_of_patience() const;
  bool finished() const;
  bool paused() const;
  bool is_due(Index every) const;
  double flops_of_step(Index offset) const;  // For a batch that starts at this offset in its epoch.

  void take_steps(StopConditions& stop);
  unsigned requests(StopConditions& stop);
  void take_step(unsigned requests);
  void handle_fault(const Fault& fault, const StepReport& report);
  Scores validate();
  Scores score(const Dataset& data);
  void check_data() const;
  void save();
  void save_workers();
  void conclude(bool took_steps);
  std::function<void(const Failure&)> failure_recorder() const;
  void record_own_failure() const;

  const Job& job_;
  const TrainSettings& settings_;
  const TrainData& data_;
  SavedRun& run_;
  TrainState& state_;
  Replica& replica_;
  Trainer& trainer_;
  Index total_steps_;
  bool stopped_ = false;
  double data_checked_at_ = 0;
  double longest_parts_ = 0;             // The seconds that saving the workers' state has taken.
  std::string first_fault_;              // Among the steps that were skipped in a row.
  std::optional<Scores> current_valid_;  // The scores of the weights as they are now.
  // Only the leader has these four.
  const OutFolder* folder_;
  std::unique_ptr<MetricsLog> metrics_;
  std::unique_ptr<Progress> progress_;
  std::unique_ptr<StartsLog> starts_;
  Saver saver_;
};

}  // namespace lockstep
