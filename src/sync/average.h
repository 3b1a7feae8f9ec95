#pragma once

#include "src/sync/worker.h"

namespace lockstep {

// Sums how far all shards' weights have moved, behind the work of the compute stream.
class Average {
 public:
  // Writes how far the weights of this rank's shard in a turn have moved.
  using Displacement = std::function<void(int turn, Floats out)>;

  explicit Average(const SyncContext& context);

  // Memory of the weights' size. The caller may use it while nothing is under way.
  Floats scratch() const { return displacement_.span(); }
  void start(Displacement displacement, Key key);
  bool progress() { return under_way_ && communicator_.progress(); }
  // Between steps: starts the next turn, if the last has ended.
  void take_turns();
  Floats finish();  // Returns the sum.

  const Communicator& communicator() const { return communicator_; }
  Index bytes(Codec codec) const;  // That this rank sends for one sum.

 private:
  std::vector<ExchangePlan::Region> regions(Codec codec) const;
  void start_turn();
  Floats sum() const { return sum_.size() > 0 ? sum_.span() : displacement_.span(); }

  const SyncContext& context_;
  Buffer<float> displacement_;
  Buffer<float> sum_;  // Only for several turns.
  Communicator communicator_;
  std::optional<Communicator::Handle> under_way_;
  Displacement write_displacement_;
  Key key_;
  int turns_started_ = 0;
};

}  // namespace lockstep
