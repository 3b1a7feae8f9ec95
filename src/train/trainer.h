#pragma once

#include <deque>

#include "src/infer/replica.h"
#include "src/monitor/step_times.h"
#include "src/sync/gather.h"
#include "src/sync/outer_loop.h"
#include "src/sync/reducer.h"
#include "src/train/sampler.h"

namespace lockstep {

struct StepResult {
  // These five are of this rank's first worker.
  LossTotals totals;
  Index predictions = 0;  // Each token of a text counts as one.
  Index samples = 0;
  bool is_skipped = false;
  std::optional<double> gradient_norm;  // Before clipping. Only a worker's first rank knows it.

  Notices notices;  // The same on all ranks. They may tell of earlier steps.
  Index bytes_sent = 0;
};

// Takes steps of training, on all ranks together. Each worker has a reducer and an optimizer, and
// the outer loop is around them.
class Trainer {
 public:
  Trainer(const Job& job, Backend backend, const ExchangePlan& plan, const TrainSettings& settings,
          const Sampler& sampler, Replica& replica, int threads = 1);

  // Moves `state` past the step, unless the notices have kDropRequest.
  StepResult step(TrainState& state, double rate, unsigned requests);
  // For a site: moves `state` past the steps that the others have taken without it, if any.
  bool skip_missed_steps(TrainState& state);

  // Every tensor that outlasts a step. Every rank calls it, and the model then has the global
  // weights.
  StateDict state_dict(const TrainState& state);
  OuterLoop& outer_loop() { return outer_loop_; }
  const std::optional<Error>& read_error() const { return read_error_; }  // Behind that request.
  const StepTimes& times() const { return times_; }

  // What this rank sends in a mean step: without the rows of tables, with those of the last step,
  // and if it summed the gradients in every step, in fp32.
  double bytes_per_step() const;
  double measured_bytes_per_step() const;
  double fp32_bytes_per_step() const;
  std::string describe_exchange() const;
  std::string describe_gather() const {
    return workers_.front().gather->describe();
  }  // Under a partition.

 private:
  struct Worker {
    Worker(const WorkerRanks& own, const SyncContext& context, const OptimizerSettings& settings,
           bool overlaps_gather);

    const WorkerRanks& ranks;
    Optimizer optimizer;
    std::unique_ptr<WeightGather> gather;  // Under a partition.
    Reducer reducer;
    Index last_bytes = 0;
  };

  // One worker's step.
  struct Work {
    Worker& worker;
    StepCounters& counters;
    const TrainState& state;  // Before the step.
    Index predictions = 0;
  };

  StepResult step_worker(Work work, double rate, unsigned requests);
  void forward_backward(const Work& work, Range shard, Pass pass, const Selection& afterwards);
  std::optional<Batch> fetch(const Selection& selection);
  Range shard_in(const Worker& worker, const TrainState& state, int turn) const;
  Selection selection_after(const Work& work, int turn) const;
  float loss_scale(const Work& work) const;
  Pass pass_for(const Work& work, LossTotals* totals) const;
  void find_touched_rows(const Worker& worker, const TrainState& state);
  std::vector<Fault> skip(const Work& work, const Reducer::Result& reduced);
  std::string find_bad_tensor(const Work& work, int turn);
  std::array<Range, 2> carried_by(int shard, ConstFloats carried) const;
  double outer_bytes_per_step() const;
  void charge(double& part) { part += now() - std::exchange(charged_until_, now()); }

  const Job& job_;
  Sampler sampler_;
  Index seed_;
  Index round_steps_;
  Replica& replica_;
  std::vector<WorkerRanks> ranks_;
  OuterLoop outer_loop_;
  std::deque<Worker> workers_;
  std::vector<Index> ids_;
  std::vector<Index> labels_;
  std::optional<Error> read_error_;
  StepTimes times_;
  double charged_until_ = 0;
};

}  // namespace lockstep
