#pragma once

#include "src/sync/average.h"
#include "src/sync/round_reports.h"

namespace lockstep {

// Local steps (DiLoCo, arXiv 2311.08105). Each worker trains its own copy of the weights. Every H
// steps the workers average how far they have moved, and a Nesterov step along that average moves
// the global weights. The average travels while the next steps run, and then each worker goes on
// from the new global weights, plus how far it has moved meanwhile.
//
// The outer loop knows nothing of gradients and optimizers. The model has room for one copy of the
// weights, and the loop swaps in the one that is needed. Without local steps it does nothing.
class OuterLoop {
 public:
  OuterLoop(SyncContext context, const LocalStepSettings& settings, Key key,
            std::span<const WorkerRanks> workers);

  // Puts the weights of one of this rank's workers into the model, and returns its counters.
  StepCounters& swap_in(size_t worker, TrainState& state);
  // Takes the notices of this rank's workers, and returns those that all ranks have by now.
  Notices after_step(TrainState& state, Notices own);
  // Ends a run: the model gets the average of an unfinished round. No other state changes, so that
  // the run can be made longer with the same bits.
  Notices take_final_average(TrainState& state);
  // Returns the notices that are still under way or held back, which a save would lose.
  Notices flush_notices(TrainState& state);
  // Every rank calls it before it reads the model's weights or the state.
  void load_global_weights();
  bool progress() { return average_ && average_->progress(); }

  // Adds its own tensors, and marks the workers' optimizer state as theirs.
  void add_state(StateDict& state, const TrainState& position,
                 const std::vector<StateDict>& of_optimizers) const;
  std::vector<WorkerState> worker_states();

  Index max_request_delay() const { return average_ ? settings_.every + settings_.delay : 0; }
  Index bytes_sent() const { return averages_ * bytes_per_round(context_.plan.compressed.codec); }
  Index bytes_per_round(Codec codec) const { return average_ ? average_->bytes(codec) : 0; }
  // Empty without local steps. `bytes` is what this rank sends in a mean step.
  std::string describe(double bytes) const;

 private:
  struct LocalWorker {
    const WorkerRanks& ranks;
    Buffer<float> weights;  // While they are not in the model.
    Buffer<float> sent;     // Its weights as they went into the last average.
    WorkerPosition position;
  };

  Buffer<float> zeros() const;
  Floats home_of(const LocalWorker* worker) const;
  Floats weights_of(const LocalWorker* worker) const;
  void move_into_model(const LocalWorker* worker);
  void send_reports(bool checks_weights);
  void receive_reports(Index step);
  void start_average(Index step);
  void finish_average();
  void deliver_reports(Notices& notices, TrainState& state);
  void apply_outer_updates(Index due_by);
  void apply_outer_update(Floats weights, const LocalWorker& worker) const;
  void outer_step(ConstFloats sum, Range range, Floats momentum, Floats partial,
                  Floats weights) const;
  std::array<Range, 3> outer_regions() const;

  SyncContext context_;
  LocalStepSettings settings_;
  Key key_;
  std::optional<Average> average_;
  std::optional<RoundReports> reports_;
  Buffer<float> global_;
  Buffer<float> momentum_;
  Buffer<float> piece_;  // Scratch for the final average.
  Buffer<double> squares_;
  std::vector<LocalWorker> workers_;
  const LocalWorker* in_model_ = nullptr;  // Null stands for the global weights.
  Index sent_at_ = 0;                      // The step of the average that is under way, or 0.
  Index delivers_at_ = 0;                  // The step at which its reports are due, or 0.
  Index averages_ = 0;
};

}  // namespace lockstep
