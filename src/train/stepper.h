#pragma once

#include "src/infer/replica.h"
#include "src/monitor/step_times.h"
#include "src/sync/sync.h"
#include "src/train/sampler.h"

namespace lockstep {

// If it has a bad shard, the step was skipped, and the weights are as they were.
struct StepResult : Agreement {
  Index predictions = 0;  // In the batch. Each token of a text counts as one.
  Index bytes_sent = 0;
  std::string bad_tensor;  // The first that was not finite, as in "the output of dense_2".
  bool rescaled = false;   // The loss scale was to blame, and has shrunk.
};

// Takes steps of training, on all ranks together.
class Stepper {
 public:
  Stepper(const ProcessGroup& group, const ExchangePlan& plan, const Sampler& sampler, Index seed,
          Replica& replica, Sync& sync)
      : group_(group),
        plan_(plan),
        sampler_(sampler),
        seed_(seed),
        replica_(replica),
        sync_(sync) {}

  // Moves `state` past the step.
  StepResult step(TrainState& state, double rate, unsigned requests);

  // The weights, what layers carry from batch to batch, and the sync's state if it is wanted.
  StateDict state_dict(bool with_sync = true) const;
  const StepTimes& times() const { return times_; }

 private:
  Range shard_at(const TrainState& state, int turn) const {
    return sampler_.shard_at(state, plan_.shard_in(turn, group_.rank()));
  }
  float loss_scale(const TrainState& state) const;
  Pass pass_at(const TrainState& state) const;
  void find_touched_rows(const TrainState& state);
  void run_shard(const TrainState& state, int turn, LossTotals* totals);
  void run_micro_batches(const TrainState& state, Range shard, Pass pass, LossTotals* totals,
                         const Selection& afterwards = {});
  void skip(const TrainState& before, TrainState& state, StepResult& result);
  std::string find_bad_tensor(const TrainState& state, int turn);

  const ProcessGroup& group_;
  const ExchangePlan& plan_;
  Sampler sampler_;
  Index seed_;
  Replica& replica_;
  Sync& sync_;
  std::vector<Index> ids_;
  std::vector<Index> labels_;
  StepTimes times_;
  Index predictions_ = 0;  // In the batch at hand.
};

}  // namespace lockstep
