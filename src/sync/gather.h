#pragma once

#include <map>

#include "src/sync/worker.h"

namespace lockstep {

// Gives the ranks of a node the weights that each has updated. On a GPU they travel in the order in
// which the next forward pass needs them, and each layer waits only for its own.
class WeightGather {
 public:
  // All ranks of the context construct it together.
  explicit WeightGather(const SyncContext& context, bool overlaps);
  ~WeightGather() {
    parameters_.wait_for_weights = [](const Parameter*) {};
  }
  WeightGather(const WeightGather&) = delete;
  WeightGather& operator=(const WeightGather&) = delete;

  void start();  // After an update.
  void finish() { wait_for(std::ssize(spans_)); }
  bool progress() { return node_.progress(); }

  Communicator& node() { return node_; }
  std::string describe() const;

 private:
  Tensor gathered() const;
  void wait_for(Index spans);

  Parameters& parameters_;
  Stream& stream_;
  bool overlaps_;
  Communicator node_;
  std::vector<Partition::Span> spans_;
  std::map<const Parameter*, Index> spans_needed_;  // How many must have arrived.
  std::vector<Communicator::Handle> under_way_;
  Index arrived_ = 0;
};

}  // namespace lockstep
