#pragma once

#include <set>

#include "src/optim/train_state.h"
#include "src/train/settings.h"

namespace lockstep {

// Says which samples a shard takes in a step, as PyTorch's DistributedSampler does. Its ranges are
// of indices into the epoch's shuffled order.
class Sampler {
 public:
  Sampler(const Dataset& data, const Task& task, const TrainSettings& settings, int shards);

  int shards() const { return shards_; }
  Index largest_shard() const { return ceil_div(own_part({0, batch_}).size(), shards_); }
  Index streams() const { return streams_; }  // 0 unless a text is read in order.
  // The most samples that go through the model at once. Examples fill the room of so many contexts.
  Index micro_batch() const { return micro_batch_; }
  // The shapes of all passes that any rank makes in an epoch.
  std::set<PassShape> passes() const;

  Range batch_at(const TrainState& state) const;
  TrainState after_batch(TrainState state) const;
  Range part_of(Range batch, int shard) const { return piece_of(own_part(batch), shard, shards_); }
  Index samples_of_site(int site, Range steps) const;        // Steps count from 0 here.
  Range shard_at(const TrainState& state, int shard) const;  // Empty past the last shard.
  Selection select(const TrainState& state, Range indices) const;
  Selection first_micro_batch(const TrainState& state, Range indices) const;

 private:
  Range own_part(Range batch) const { return sites_.share_of(batch, sites_.site); }

  SiteSettings sites_;
  const Dataset* data_;
  Key order_;
  int shards_;
  Index batch_;
  Index epoch_size_;
  Index streams_;
  Index micro_batch_;
  Index context_;
};

}  // namespace lockstep
