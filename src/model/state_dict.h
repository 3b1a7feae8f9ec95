#pragma once

#include <string>
#include <vector>

#include "ops/buffer.h"

namespace lockstep {

// A named tensor that outlasts a step, or a range of one, and its owner: all ranks, a shard, or
// under local steps a worker.
struct StateTensor {
  static constexpr int kAll = -1;
  // What a resume does if the checkpoint has no tensor of this path and shape.
  enum class IfAbsent {
    kRefuse,
    kKeep,
    kMeanOfShards,  // For shards/N/NAME: the mean over the shards that the checkpoint has.
  };

  std::string path;  // Its name in a checkpoint, such as optimizer/mean/dense_1/weight.
  std::vector<Index> shape;
  Range range;    // The values of the flattened tensor that this entry stands for.
  Floats values;  // On the device or the host. Empty if they belong to the shard of another rank.
  int shard = kAll;
  IfAbsent if_absent = IfAbsent::kRefuse;
  int worker = kAll;  // Only that worker's ranks list the entry, and each worker has its own paths.
  bool is_frozen = false;
  // In place of `values`, for frozen weights that the device holds in 16 bits. They may have been
  // rounded, so a checkpoint takes them from where they came.
  // So is the working copy of weights whose fp32 values are in `slices`.
  Tensor narrow;

  struct Slice {
    Range range;
    int rank;       // Of the job, or kAll.
    Floats values;  // Empty on the other ranks.
  };
  std::vector<Slice> slices;  // In place of `values`, if the ranks of a node divide them.

  Tensor on_device() const { return narrow.empty() ? Tensor(values) : narrow; }
  // Stores what this rank holds of these values, which start at `first` of its range.
  void write(Stream& stream, Index first, ConstFloats some) const {
    const Index end = first + std::ssize(some);
    if (!on_device().empty()) write_values(stream, some, on_device().column_range({first, end}));
    for (const Slice& own : slices) {
      const Range common{std::max(first, own.range.begin), std::min(end, own.range.end)};
      if (common.begin < common.end && !own.values.empty())
        write_values(stream, some.subspan(common.begin - first, common.size()),
                     own.values.subspan(common.begin - own.range.begin, common.size()));
    }
  }
};

// The one list of a run's state, which saving, resuming and the digest all walk. All ranks have its
// entries in the same order, and the ranges of one tensor follow each other.
using StateDict = std::vector<StateTensor>;

inline StateDict state_of_worker(StateDict state, int worker) {
  std::erase_if(state, [&](const StateTensor& tensor) { return tensor.worker != worker; });
  return state;
}

}  // namespace lockstep
