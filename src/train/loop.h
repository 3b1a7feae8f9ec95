#pragma once

#include "src/checkpoint/saver.h"
#include "src/data/training/train_data.h"
#include "src/job/shared_errors.h"
#include "src/job/stop_conditions.h"
#include "src/monitor/run_log.h"
#include "src/train/starting_point.h"
#include "src/train/trainer.h"

namespace lockstep {

// Takes steps, and decides between them when to validate, to save and to stop.
class TrainLoop {
 public:
  TrainLoop(const Job& job, const TrainSettings& settings, const TrainData& data, SavedRun& run,
            Replica& replica, Trainer& trainer, const StartingPoint& start, SaveOptions saving);

  ExitStatus run(StopConditions& stop, bool resumes);
  double longest_save() const { return saver_.longest_save(); }

 private:
  bool out_of_patience() const;
  bool is_at_end() const;
  bool finished() const { return is_at_end() && !is_stalled(); }
  bool paused() const;
  bool is_stalled() const { return trainer_.outer_loop().stall().has_value(); }
  bool goes_on() const { return !finished() && !paused() && !stop_requested_ && !is_stalled(); }
  bool is_due(Index every) const;
  double flops_of_step(Index offset) const;  // For a batch that starts at this offset in its epoch.

  void begin(bool resumes);
  unsigned requests(StopConditions& stop);
  void take_step(unsigned requests);
  void act_on(const Notices& notices, const StepReport* unlogged);
  void rejoin();
  void validate_if_owed();
  void save_if_due();
  void save();
  [[noreturn]] void save_and_throw(const SharedError& error);
  Scores validate();
  Scores score(const Dataset& data);
  void take_best(Outcome& outcome);
  void check_data() const;
  void conclude();

  const Job& job_;
  const TrainSettings& settings_;
  const TrainData& data_;
  SavedRun& run_;
  TrainState& state_;
  Replica& replica_;
  Trainer& trainer_;
  RunFolder* folder_;
  std::unique_ptr<RunLog> log_;  // Only the leader has this and a folder.
  Saver saver_;                  // Its thread uses the log.
  Index total_steps_;
  bool stop_requested_ = false;
  std::optional<Index> save_due_since_;
  double data_checked_at_ = 0;
  std::string first_fault_;              // Among the steps that were skipped in a row.
  std::optional<Scores> current_valid_;  // The scores of the weights as they are now.
};

}  // namespace lockstep
