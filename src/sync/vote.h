#pragma once

#include "collectives/world.h"
#include "src/sync/exchange_plan.h"

namespace lockstep {

// Under --codec vote each shard keeps its own momentum, and sends the signs of where that points.
class Voter {
 public:
  Voter(const World& world, const OptimizerSettings& settings, const ExchangePlan& plan,
        const Parameters& parameters, Device& device, Stream& stream);

  // A shard's clipping by norm needs its whole gradient before any is sent.
  bool needs_norm() const { return ballot_.clip.limit > 0; }

  // `scale` turns the gradient into the mean over the shard; 0 is an empty shard, which abstains.
  // `squares` will hold its two squared norms, on the device.
  void begin_pass(int pass, float scale, const double* squares);
  // Replaces this part of the gradient by the shard's direction.
  void cast(Range range);
  // The step stands, so the momenta move on.
  void commit();

  // Every rank calls these. Only the leader's checkpoint gains arrays.
  void save(io::Checkpoint& checkpoint) const;
  // False if the checkpoint has no momenta. Shards that it lacks start from their mean.
  bool load(const io::Checkpoint& checkpoint);

 private:
  struct Shard {
    Buffer<float> momentum;
    Buffer<float> next;
    bool has_voted = false;
  };

  const World& world_;
  int shard_count_;
  const Parameters& parameters_;
  Stream& stream_;
  ops::Ballot ballot_;
  std::vector<Shard> shards_;  // This rank's, by pass.
  int pass_ = 0;
};

}  // namespace lockstep
