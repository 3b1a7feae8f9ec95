#pragma once

#include "src/sync/worker.h"

namespace lockstep {

// The shards' side of a majority vote (arXiv 1810.05291). Each keeps its own momentum, and sends
// the signs of where that points in place of its gradient. Tables are summed as usual.
class Vote {
 public:
  Vote(const SyncContext& context, const OptimizerSettings& optimizer);

  // An empty shard abstains. `squares` will hold the squared norm of its gradient, on the device.
  void begin_shard(int turn, Index samples, Index batch, float loss_scale, double* squares);
  // Clipping by norm needs the shard's whole gradient, so no bucket can leave early.
  bool needs_whole_gradient() const { return direction_.clip.limit != 0; }
  // Replaces a bucket of the gradient by the direction of the shard's momentum.
  void replace_gradient(Range bucket);
  void keep_momenta();  // After a step that was not skipped.

  StateDict state_dict() const;

 private:
  struct Shard {
    Buffer<float> momentum;
    Buffer<float> next;  // Kept apart, since the step may yet be skipped.
    bool has_voted = false;
  };

  const SyncContext& context_;
  Index length_;
  ops::MomentumDirection direction_;
  std::vector<Shard> shards_;  // This rank's, by turn.
  Shard* voting_ = nullptr;
};

}  // namespace lockstep
