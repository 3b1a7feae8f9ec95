#pragma once

#include "src/model/loss.h"
#include "src/sync/touched_rows.h"
#include "src/sync/vote.h"

namespace lockstep {

// Sums the gradients of a worker's shards, as the Reducer of PyTorch's DDP does. They travel in
// buckets, each of which leaves as soon as the backward pass has finished it.
//
// With the last buckets, each shard sends all ranks a record of its loss, its gradient's norm and
// its rank's requests. All ranks merge the records in shard order, and so decide alike.
class Reducer {
 public:
  struct Step {
    Key key;
    Index samples = 0;  // In all of the worker's shards together.
    float loss_scale = 1;
  };

  struct Result {
    LossTotals totals;
    unsigned requests = kNoRequest;     // Of all ranks together.
    std::optional<SummedGradient> sum;  // Empty if the step must be skipped.
    int bad_shard = -1;                 // The first whose loss or gradient was not finite.
  };

  // `also_progress` moves along an exchange that is not the reducer's own. `node` joins the ranks
  // of the parameters' partition, if there is one.
  Reducer(SyncContext context, const OptimizerSettings& optimizer,
          std::function<bool()> also_progress, Communicator* node = nullptr);
  ~Reducer() { context_.device.set_progress_callback({}); }
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  // A step calls these in the order in which they stand, once the tables' rows are united.
  void begin_step(const Step& step);
  // These three are called in each turn, even if this rank's shard has no samples. The first
  // returns where the shard's loss is to be added up, on the device.
  LossTotals* begin_shard(int turn, Index samples);
  void add(const Parameter& ready);
  void end_shard();
  void wait_for_device();
  Result finish(unsigned requests);  // Waits for the other ranks.
  // That of the sum without the codec's noise. Only the first rank knows it, and a vote has none.
  std::optional<double> gradient_norm();

  TouchedRows& touched_rows() { return touched_rows_; }
  StateDict state_dict() const { return vote_ ? vote_->state_dict() : StateDict(); }

  Index bytes_sent() const { return communicator_.bytes_sent() + touched_rows_.bytes_sent(); }
  Index bytes_per_step(Codec codec) const;  // Without the rows of tables.
  std::string describe() const;

 private:
  struct Record {
    LossTotals totals;
    // Squared norms of the gradient's compressed region, and of the rest, which has little noise.
    double compressed_squares = 0;
    double other_squares = 0;
    std::uint64_t requests = kNoRequest;
  };

  bool progress();
  void progress_until(Event& event);
  void measure(Range bucket, double* squares);
  void send(const Method& method, Range bucket);
  void wait_for_buckets();
  Result merge_records();
  void square_blocks();
  SummedGradient summed_gradient();
  Floats output() const {
    return separate_sum_.size() > 0 ? separate_sum_.span() : parameters_.gradient();
  }

  SyncContext context_;
  const ExchangePlan& plan_ = context_.plan;
  const Parameters& parameters_ = context_.parameters;
  Stream& stream_ = context_.stream;
  NormCorrection correction_;
  bool denoises_;  // The optimizer takes the codec's noise out of its second moment.
  bool clips_;
  Buffer<float> separate_sum_;  // With several turns, the gradient cannot hold the sum.
  Communicator communicator_;
  std::function<bool()> also_progress_;
  Communicator* node_;
  std::optional<Communicator::Handle> under_way_;
  std::optional<Vote> vote_;
  TouchedRows touched_rows_;
  Buffer<Record> records_;  // One for each turn.
  HostBuffer<Record> host_records_;
  Buffer<float> block_squares_;  // Of the sum's large matrices.
  Buffer<double> sum_squares_;   // Of the sum's compressed region, and of the rest.
  HostBuffer<double> host_sum_squares_;
  std::unique_ptr<Event> records_copied_;
  std::unique_ptr<Event> squares_copied_;

  Step step_;
  int turn_ = 0;
  Index sent_end_ = 0;
  std::string my_message_;  // The records, and the rows of the next step.
  std::string all_messages_;
  Record merged_;
  ops::NormClip norm_;
};

// The bucket that leaves once this parameter is ready, if those before ended there. It may be
// empty.
Range bucket_until(const Parameter& ready, Index sent_end, const Parameters& parameters,
                   const Device& device);

}  // namespace lockstep
