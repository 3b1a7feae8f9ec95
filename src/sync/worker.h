#pragma once

#include "src/optim/optimizer.h"
#include "src/optim/train_state.h"
#include "src/sync/exchange_plan.h"

// A worker is a set of shards that share their weights and sum their gradients in every step.
// Without local steps, all shards are one worker. With them, each shard is one, or each node,
// or the whole job if it is a site.
namespace lockstep {

// The codecs square a rotated block's values in fp32, which would overflow not far above this.
constexpr double kLargestSquares = 1e24;

// Any rank can ask all ranks to act after the same step.
enum Request : unsigned {
  kNoRequest = 0,
  kSaveRequest = 1,
  kStopRequest = 2,
  kCheckDataRequest = 4,
  kDropRequest = 8  // A rank could not read its samples, so the step is not taken.
};

// Steps that were skipped, because something in them was not finite.
struct Fault {
  Index step = 0;  // The first of them.
  Index last_step = 0;
  Index count = 1;
  Index in_a_row = 0;  // The longest run of skipped steps that they are part of.
  int rank = 0;
  std::string tensor;  // The first that was not finite, as in "the output of dense_2".
};

// What ranks must tell each other to act alike.
struct Notices {
  unsigned requests = kNoRequest;
  std::vector<Fault> faults;

  void add(const Notices& more) {
    requests |= more.requests;
    faults.insert(faults.end(), more.faults.begin(), more.faults.end());
  }
};

// What a reducer and an outer loop work with. `group` and `plan` are of the ranks that they join.
struct SyncContext {
  ProcessGroup group;
  Backend backend;
  ExchangePlan plan;
  Parameters& parameters;
  Device& device;
  Stream& stream;
};

struct WorkerRanks {
  int number;
  ProcessGroup group;
  ExchangePlan plan;        // How these ranks sum their gradients.
  std::vector<int> shards;  // The run's number for each shard of that plan.
};

// Under local steps, what a worker has for itself beside its tensors.
struct WorkerPosition : StepCounters {
  Index merges_at = 0;       // The step after which it applies the last average, or 0.
  bool has_weights = false;  // Otherwise it starts from the global ones.
  Index samples = 0;         // Since it sent its last update.
  Index sent_samples = 0;    // In that update.
};

struct WorkerState {
  const WorkerRanks& ranks;
  WorkerPosition& position;
};

// Under local steps: whether the ranks of a node are one worker, and how a worker's ranks sum.
bool workers_are_nodes(const ExchangePlan& plan);
ExchangePlan plan_within_worker(const Topology& topology);

// The workers that this rank is part of. All ranks call it together.
std::vector<WorkerRanks> workers_of_rank(const ProcessGroup& job, const ExchangePlan& plan,
                                         const LocalStepSettings& local);
int count_workers(const ExchangePlan& plan, const LocalStepSettings& local);

// The settings of the optimizer that follows a reducer. Refuses one that does not suit the codec.
OptimizerSettings optimizer_after(Codec codec, OptimizerSettings asked);

// In bytes, beside the weights and their gradient.
struct SyncMemory {
  double held = 0;      // On a rank's device, the optimizers included.
  double exchange = 0;  // There too.
  double on_host = 0;   // Of the outer loop, as a rank's share of its node's.
  double saved_by_leader = 0;
  double saved_by_workers = 0;  // By each rank.
};
SyncMemory sync_memory(const Device& device, const ExchangePlan& plan,
                       const LocalStepSettings& local, const Parameters& parameters,
                       double optimizer, double optimizer_state);

}  // namespace lockstep
