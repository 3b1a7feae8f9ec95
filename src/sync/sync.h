#pragma once

#include "src/model/loss.h"
#include "src/optim/optimizer.h"
#include "src/optim/step_counters.h"
#include "src/sync/exchange_plan.h"

namespace lockstep {

// Any rank can ask all ranks to act after the same step.
enum Request : unsigned {
  kNoRequest = 0,
  kSaveRequest = 1,
  kStopRequest = 2,
  kCheckDataRequest = 4
};

// A step that was skipped, because something in it was not finite.
struct Fault {
  Index step = 0;
  int rank = 0;
  std::string tensor;  // The first such, as in "the output of dense_2".
  Index in_a_row = 0;
};

struct StepResult {
  // These three are of this rank's first worker.
  LossTotals totals;
  Index predictions = 0;  // Each token of a text counts as one.
  bool is_skipped = false;
  // All ranks have the same in these two, which may tell of earlier steps.
  std::optional<Fault> fault;
  unsigned requests = kNoRequest;

  Index bytes_sent = 0;
  std::optional<double> gradient_norm;  // Before clipping. Only a worker's first rank knows it.
};

class GradientSync;

// Some shards that share their weights and sum their gradients in every step. Unless the run takes
// local steps, all shards are one worker.
struct Worker {
  GradientSync& sync;
  StepCounters& counters;
  const std::vector<int>& shards;  // The run's number for each shard of the sync's plan.
};

// The state that a worker has for itself. It never leaves that worker's ranks.
struct WorkerState {
  struct Position : StepCounters {
    Index merges_at = 0;       // The step after which it takes in the last average, or 0.
    bool has_weights = false;  // Otherwise it starts from the shared ones.
  };

  int number;
  const ProcessGroup& group;
  StateDict tensors;
  Position& position;
};

struct SyncContext {
  ProcessGroup group;
  Backend backend;
  ExchangePlan plan;
  OptimizerSettings optimizer;
  Parameters& parameters;
  Device& device;
  Stream& stream;
  LocalStepSettings local;
  Key key;  // For the codec of averages.
  std::function<bool()>
      other_progress;  // Moves along an exchange that is not its own. May be empty.
};

// Decides how the replicas agree. In each step, the stepper enters and leaves each of this rank's
// workers, and then ends the step.
class Sync {
 public:
  virtual ~Sync() = default;

  virtual int workers() const { return 1; }  // Of all ranks together.
  virtual int workers_here() const { return 1; }
  // Puts the worker's weights into the model.
  virtual Worker enter_worker(int index, StepCounters& of_run) = 0;
  virtual void leave_worker(int index, StepResult result) = 0;
  // `step` counts this one too.
  virtual StepResult end_step(Index step, bool is_last, StepCounters& of_run) = 0;

  // Puts the weights that all ranks share into the model, once nothing is under way. Every rank
  // calls it before it reads the weights or the state.
  virtual void settle() {}
  // What goes into the checkpoint beside the weights. Ask again after each step, since buffers may
  // swap.
  virtual StateDict state_dict() const = 0;
  virtual std::vector<WorkerState> own_states() { return {}; }

  virtual Index max_request_delay() const { return 0; }  // The most that a request may be late.
  virtual Index bytes_sent() const = 0;
  // What this rank sends in a mean step, but for the rows of tables; and what summing every step
  // in fp32 would send.
  virtual double bytes_per_step() const = 0;
  virtual double plain_bytes_per_step() const = 0;
  virtual std::string describe() const = 0;
};

// These two structs are in bytes.
struct StateSizes {
  double weights;  // Those that are trained, in fp32.
  double gradient;
  double optimizer;        // All that one optimizer holds.
  double optimizer_state;  // The part of that which is saved.
};

struct SyncMemory {
  double held = 0;  // On a rank's device, beside the weights and their gradient.
  // What goes into a checkpoint beside the weights.
  double saved = 0;
  double saved_from_shards = 0;
};

// What must be known about a sync before it is made.
struct SyncKind {
  bool (*is_chosen)(const ExchangeSettings& settings);
  // Refuses what cannot serve. Returns the settings of the optimizer that it makes.
  OptimizerSettings (*update_for)(const ExchangeSettings& settings, OptimizerSettings asked);
  SyncMemory (*memory)(const ExchangePlan& plan, const StateSizes& sizes);
  std::unique_ptr<Sync> (*make)(const SyncContext& context);
};

extern const SyncKind kSumSync;
extern const SyncKind kVoteSync;
extern const SyncKind kLocalSync;

inline const SyncKind& choose_sync(const ExchangeSettings& settings) {
  constexpr std::array kSyncs{&kLocalSync, &kVoteSync, &kSumSync};  // The last takes what is left.
  return **std::ranges::find_if(kSyncs,
                                [&](const SyncKind* kind) { return kind->is_chosen(settings); });
}

}  // namespace lockstep
