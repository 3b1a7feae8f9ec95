#pragma once

#include "src/sync/reducer.h"
#include "src/sync/sync.h"
#include "src/sync/touched_rows.h"

namespace lockstep {

// What all of a worker's ranks know about a step once they have merged its records.
struct Agreement {
  LossTotals totals;
  int bad_shard = -1;              // The first whose loss or gradient was not finite, if any.
  unsigned requests = kNoRequest;  // Of all ranks together.
};

// One worker, whose gradients are allreduced in every step. A subclass says what becomes of the
// sum.
class GradientSync : public Sync {
 public:
  struct Step {
    Key key;
    Index samples = 0;  // In all of the worker's shards together.
    float loss_scale = 1;
  };

  GradientSync(const SyncContext& context, const OptimizerSettings& of_update);

  const ProcessGroup& group() const { return context_.group; }
  const ExchangePlan& plan() const { return context_.plan; }
  TouchedRows& touched_rows() { return touched_rows_; }

  // The stepper calls these in the order in which they stand, once the tables' rows are united.
  void begin_step(const Step& step);
  // These three are called once for each turn, even if this rank's shard has no samples. The first
  // returns where the shard's loss is to be added up, on the device.
  virtual LossTotals* begin_shard(int turn, Index samples);
  virtual void on_gradient(const Parameter& ready) { reducer_.add(ready); }
  void end_shard();
  void wait_for_device();
  // Waits for the other ranks. The weights and all state are still as they were before the step.
  Agreement agree(unsigned requests);
  // Updates the weights, unless the step is skipped. `updates` counts this one too.
  virtual void finish_step(double rate, Index updates) = 0;
  // After `finish_step`: that of the summed gradient without the codec's noise, if it is known.
  virtual std::optional<double> gradient_norm() { return {}; }

  Worker enter_worker(int /*index*/, StepCounters& of_run) override {
    return {*this, of_run, shards_};
  }
  void leave_worker(int /*index*/, StepResult result) override { result_ = std::move(result); }
  StepResult end_step(Index /*step*/, bool /*is_last*/, StepCounters& /*of_run*/) override {
    return result_;
  }
  StateDict state_dict() const override { return optimizer_.state_dict(); }
  Index bytes_sent() const override {
    return reducer_.communicator().bytes_sent() + touched_rows_.bytes_sent();
  }
  double bytes_per_step() const override {
    return static_cast<double>(reducer_.bytes_per_step(plan().compressed.codec));
  }
  double plain_bytes_per_step() const override {
    return static_cast<double>(reducer_.bytes_per_step(Codec::kFp32));
  }
  std::string describe() const override;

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
  Buffer<Record> records_;   // One for each turn.
  GradientSquares squares_;  // Summed over all shards' records.

 private:
  TouchedRows touched_rows_;
  HostBuffer<Record> my_records_;
  std::unique_ptr<Event> records_copied_;
  std::string my_message_;  // The records, and the rows of the next step.
  std::string all_messages_;
  std::vector<int> shards_;
  StepResult result_;
  int turn_ = 0;
};

std::unique_ptr<GradientSync> make_sum_sync(const SyncContext& context);

}  // namespace lockstep
