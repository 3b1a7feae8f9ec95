#pragma once

#include "ops/base/clock.h"
#include "src/infer/replica.h"
#include "src/monitor/step_times.h"
#include "src/sync/gradient_sync.h"
#include "src/train/sampler.h"

namespace lockstep {

// Takes steps of training, on all ranks together.
class Stepper {
 public:
  Stepper(const ProcessGroup& group, const Sampler& sampler, Index seed, Replica& replica,
          Sync& sync)
      : group_(group), sampler_(sampler), seed_(seed), replica_(replica), sync_(sync) {}

  // Moves `state` past the step.
  StepResult step(TrainState& state, double rate, unsigned requests, bool is_last = false);

  // The shared weights, what layers carry from batch to batch, and the sync's state if it is
  // wanted. Every rank calls it.
  StateDict state_dict(bool with_sync = true) const;
  Sync& sync() const { return sync_; }
  const StepTimes& times() const { return times_; }

 private:
  // One worker's step.
  struct Work : Worker {
    const TrainState& state;  // Before the step.
    Index predictions = 0;
  };

  int shard_in(const Worker& worker, int turn) const;
  float loss_scale(const Work& work) const;
  Pass pass_for(const Work& work) const;
  Selection selection_after(const Work& work, int turn) const;
  StepResult step_worker(Work work, double rate, unsigned requests);
  void charge(double& part) { part += now() - std::exchange(charged_until_, now()); }
  void find_touched_rows(const Worker& worker, const TrainState& state);
  void run_shard(const Work& work, int turn, LossTotals* totals);
  void run_micro_batches(const TrainState& state, Range shard, Pass pass, LossTotals* totals,
                         const Selection& afterwards = {});
  std::optional<Fault> skip(const Work& work, const Agreement& agreement);
  std::string find_bad_tensor(const Work& work, int turn);
  std::array<Range, 2> carried_by(int shard, ConstFloats carried) const;

  const ProcessGroup& group_;
  Sampler sampler_;
  Index seed_;
  Replica& replica_;
  Sync& sync_;
  std::vector<Index> ids_;
  std::vector<Index> labels_;
  StepTimes times_;
  double charged_until_ = 0;
};

}  // namespace lockstep
