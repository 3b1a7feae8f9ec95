#pragma once

#include "src/model/loss.h"
#include "src/sync/reducer.h"

namespace lockstep {

// Any rank can ask all ranks to act after the same step.
enum Request : unsigned {
  kNoRequest = 0,
  kSaveRequest = 1,
  kStopRequest = 2,
  kCheckDataRequest = 4
};

// What all ranks know about a step once they have merged its records.
struct Agreement {
  LossTotals totals;
  int bad_shard = -1;              // The first whose loss or gradient was not finite, if any.
  unsigned requests = kNoRequest;  // Of all ranks together.
};

struct SyncContext {
  const ProcessGroup& group;
  Backend backend;
  const ExchangePlan& plan;
  OptimizerSettings optimizer;
  Parameters& parameters;
  Device& device;
  Stream& stream;
};

// Decides how the replicas agree on a step. The stepper calls these in the order in which they
// stand. By default each gradient is allreduced, and a subclass says what becomes of the sum.
class Sync {
 public:
  struct Step {
    Key key;
    Index samples = 0;  // In the batch, on all ranks together.
    float loss_scale = 1;
  };

  Sync(const SyncContext& context, const OptimizerSettings& of_update);
  virtual ~Sync() = default;

  // Each table's `rows` are those that this rank will touch.
  virtual void begin_step(const Step& step);
  // These three are called once for each turn, even if this rank's shard has no samples. The first
  // returns where the shard's loss is to be added up, on the device.
  virtual LossTotals* begin_shard(int turn, Index samples);
  virtual void on_gradient(const Parameter& ready) { reducer_.add(ready); }
  virtual void end_shard();
  void wait_for_device();
  // Waits for the other ranks. The weights and all state are still as they were before the step.
  virtual Agreement agree(unsigned requests);
  // Updates the weights, unless the step is skipped. `updates` counts this one too.
  virtual void finish_step(double rate, Index updates) = 0;

  // Its own state, and the optimizer's. Ask again after each step, since buffers may swap.
  virtual StateDict state_dict() const { return optimizer_.state_dict(); }

  const Reducer& reducer() const { return reducer_; }
  Index bytes_sent() const { return reducer_.communicator().bytes_sent() + id_bytes_sent_; }

 protected:
  // What a shard tells all ranks with each step.
  struct Record {
    LossTotals totals;
    GradientSquares squares;
    std::uint64_t requests = kNoRequest;
  };

  void apply(SummedGradient gradient, double rate, Index updates);

  SyncContext context_;
  Optimizer optimizer_;
  Reducer reducer_;
  Step step_;
  Buffer<Record> records_;    // One for each turn.
  double coded_squares_ = 0;  // Summed over all shards' records.

 private:
  HostBuffer<Record> my_records_;
  std::unique_ptr<Event> records_copied_;
  std::vector<Record> all_records_;
  int turn_ = 0;
  Index id_bytes_sent_ = 0;
};

// What must be known about a sync before it is made.
struct SyncKind {
  bool (*is_chosen)(const ExchangeSettings& settings);
  // The settings of the update that all ranks make alike. It refuses an optimizer that cannot
  // serve.
  OptimizerSettings (*update_for)(OptimizerSettings asked);
  int buffers_per_shard;  // Each of the size of the weights.
  std::unique_ptr<Sync> (*make)(const SyncContext& context);
};

extern const SyncKind kSumSync;
extern const SyncKind kVoteSync;

const SyncKind& choose_sync(const ExchangeSettings& settings);

}  // namespace lockstep
