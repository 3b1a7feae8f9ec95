#pragma once

#include "src/sync/host_weights.h"
#include "src/sync/round_reports.h"
#include "src/sync/rounds.h"

namespace lockstep {

// Local steps, as the trainer takes them: it says at which steps the rounds of
// collectives/outer/loop.h start and are merged. What that calls shared weights are the global
// weights here.
//
// It knows nothing of gradients and optimizers. The model has room for one copy of the weights, and
// the loop swaps in the one that is needed from host memory. Without local steps it does nothing.
class OuterLoop {
 public:
  OuterLoop(SyncContext context, const ExchangeSettings& settings, Index seed, int threads,
            std::span<const WorkerRanks> workers, bool is_dry);

  // Once the model has its first weights, or those of a checkpoint. A site then joins its run.
  void begin(const TrainState& state, Index last_step, SiteEntry entry, SiteState saved);
  // Before the first step: does what a site could not before it stopped.
  void resume(TrainState& state);

  // Puts the weights of one of this rank's workers into the model, and returns its counters.
  StepCounters& swap_in(size_t worker, TrainState& state);
  // Takes the samples and the notices of this rank's workers, and returns the notices that all
  // ranks have by now. The last step ends with an average.
  Notices after_step(TrainState& state, std::span<const Index> samples, Notices own);
  // Returns the notices that are still under way or held back, which a save would lose.
  Notices flush_notices(TrainState& state);
  // Every rank calls it before it reads the model's weights or the state. Returns false if a round
  // that should have moved them has stalled.
  bool load_global_weights();

  // Why a site cannot go on, if that is so. Its state can still be saved.
  std::optional<Error> stall() const { return rounds_ ? rounds_->stall() : std::nullopt; }
  SiteState site_state() const { return rounds_ ? rounds_->site_state() : SiteState(); }
  void tell_of_divergence(Index step) {
    if (rounds_) rounds_->tell_of_divergence(ceil_div(step, settings_.every));
  }
  // If other sites have gone on without this one, it starts afresh from the global weights. Returns
  // the step from which it does, or else the present one.
  Index rejoin(const TrainState& state);

  // Adds its own tensors, and marks the workers' optimizer state as theirs.
  void add_state(StateDict& state, const TrainState& position,
                 const std::vector<StateDict>& of_optimizers);
  std::vector<WorkerState> worker_states();

  bool divides_job() const { return settings_.divides_job(); }
  Index max_request_delay() const { return divides_job() ? settings_.every + settings_.delay : 0; }
  Index bytes_sent() const { return started_rounds_ * bytes_per_round_; }
  Index bytes_per_round() const { return bytes_per_round_; }
  Index fp32_bytes_per_round() const { return fp32_bytes_per_round_; }
  // Empty without local steps. `bytes` is what this rank sends in a mean step.
  std::string describe(double bytes) const;

 private:
  struct LocalWorker {
    const WorkerRanks& ranks;
    outer::Loop::Worker* sender;  // Null except on its first rank, which alone has `parked` too.
    std::vector<float> parked;    // Its weights while they are not in the model.
    WorkerPosition position;
  };

  bool is_site() const { return settings_.sites.is_on(); }
  Floats global() const {
    return rounds_->loop() != nullptr ? rounds_->loop()->weights() : Floats();
  }
  Floats place_to_park(LocalWorker& worker);
  void move_into_model(LocalWorker* worker);
  void copy_weights(const LocalWorker& worker, Floats out);
  void send_reports();
  void deliver_reports(Notices& notices, TrainState& state);
  void start_round(Index step, Index merges_at);
  void send_updates(Index round);
  void merge_due(Index step);
  void end_site(const TrainState& state);
  void take_final_average(Notices& notices, TrainState& state);

  SyncContext context_;
  LocalStepSettings settings_;
  std::unique_ptr<HostWeights> model_;
  std::unique_ptr<Rounds> rounds_;
  std::unique_ptr<RoundReports> reports_;  // The ranks of a site tell each other in every step.
  std::vector<LocalWorker> workers_;
  LocalWorker* in_model_ = nullptr;
  bool model_is_stale_ = false;  // It has no worker's weights, and not the global ones either.
  Index last_step_ = 0;
  Index delivers_at_ = 0;  // The step at which the last round's reports are due, or 0.
  Index started_rounds_ = 0;
  Index bytes_per_round_ = 0;
  Index fp32_bytes_per_round_ = 0;
};

}  // namespace lockstep
