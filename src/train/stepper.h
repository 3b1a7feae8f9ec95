#pragma once

#include <set>

#include "src/checkpoint/train_state.h"
#include "src/monitor/step_times.h"
#include "src/sync/reducer.h"

namespace lockstep {

// Asks all ranks to act after the same step.
enum Request : unsigned { kNoRequest = 0, kSaveRequest = 1, kStopRequest = 2 };

struct StepResult {
  LossTotals totals;
  Index samples = 0;
  int bad_shard = -1;     // The first whose loss or gradient was not finite. Then nothing changed.
  std::string bad_place;  // Where that began, as in "the output of dense_2".
  bool rescaled = false;  // The loss scale was to blame, and has shrunk.
  unsigned requests = kNoRequest;  // Of all ranks together.
};

// Takes one step of training, on all ranks together.
class Stepper {
 public:
  Stepper(const World& world, Backend backend, const TrainSettings& settings,
          const ExchangePlan& plan, Replica& replica, const Dataset& data);

  // The most samples that go through the model at once.
  static Index piece_size(const TrainSettings& settings, const ExchangePlan& plan, const Task& task,
                          Index epoch_size);

  // Those that any rank makes in an epoch.
  std::set<PassShape> passes() const;

  // Moves `position` past the step.
  StepResult step(TrainState& position, double rate, unsigned requests);

  Optimizer& optimizer() { return optimizer_; }
  Voter* voter() { return voter_.get(); }  // Null unless the codec is a vote.
  const StepTimes& times() const { return times_; }
  const Reducer& reducer() const { return reducer_; }
  Index bytes_sent() const { return reducer_.bytes_sent() + id_bytes_sent_; }

 private:
  // What a shard tells all ranks with each step.
  struct Record {
    LossTotals totals;
    GradientSquares squares;
    std::uint64_t requests = kNoRequest;
  };

  float loss_scale(const TrainState& position) const;
  Range batch_at(const TrainState& position) const;
  TrainState after_batch(TrainState position) const;
  Range places_of_shard(Range batch, int shard) const;
  Range shard_of(Range batch, int pass) const;
  Selection selection(const TrainState& position, Range places) const;
  void work_on_shard(const TrainState& position, int pass, Record* record);
  void agree_on_rows(const TrainState& position);
  void apply(TrainState& position, double rate, double coded_squares, Index samples);
  void skip(const TrainState& before, TrainState& position, StepResult& result);
  std::string find_bad_place(const TrainState& position, int pass);
  Pass pass_at(const TrainState& position) const;
  void run_pieces(const TrainState& position, Range shard, Pass trip, LossTotals* totals,
                  const Selection& afterwards = {});
  Selection first_piece(const TrainState& position, Range places) const;
  StepResult merge_records(double& coded_squares) const;

  const World& world_;
  const TrainSettings& settings_;
  const ExchangePlan& plan_;
  Replica& replica_;
  const Dataset& data_;
  Index epoch_size_;
  Index piece_;
  Optimizer optimizer_;
  std::unique_ptr<Voter> voter_;
  Reducer reducer_;
  Buffer<Record> records_;  // One for each pass.
  HostBuffer<Record> my_records_;
  std::unique_ptr<Event> records_copied_;
  std::vector<Record> all_records_;
  std::vector<Index> ids_;
  std::vector<Index> labels_;
  StepTimes times_;
  Index id_bytes_sent_ = 0;
  Index predictions_ = 0;  // In the batch at hand.
};

}  // namespace lockstep
