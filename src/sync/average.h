#pragma once

#include "src/sync/sync.h"

namespace lockstep {

// Sums how far all shards' weights have moved, behind the work of the compute stream.
class Average {
 public:
  explicit Average(const SyncContext& context);

  // Memory of the weights' size. The caller may use it while nothing is under way.
  Floats scratch() const { return moved_.span(); }
  // `weights` has those of each of this rank's shards. They and `shared` must stay as they are.
  void start(std::vector<ConstFloats> weights, ConstFloats shared, Key key);
  bool progress() { return under_way_ && communicator_.progress(); }
  // Between steps: starts the next turn, if the last has ended.
  void take_turns();
  ConstFloats finish();  // Returns the sum.

  const Communicator& communicator() const { return communicator_; }
  Index bytes(Codec codec) const;  // That this rank sends for one sum.

 private:
  using Region = std::pair<Method, Range>;

  std::array<Region, 4> regions(Codec codec) const;
  void start_turn();
  Floats sum() const { return sum_.size() > 0 ? sum_.span() : moved_.span(); }

  const ExchangePlan plan_;
  const Parameters& parameters_;
  Stream& stream_;
  Buffer<float> moved_;
  Buffer<float> sum_;  // Only for several turns.
  Communicator communicator_;
  std::optional<Communicator::Handle> under_way_;
  std::vector<ConstFloats> weights_;
  ConstFloats shared_;
  Key key_;
  int turns_started_ = 0;
};

}  // namespace lockstep
