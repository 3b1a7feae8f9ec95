#pragma once

#include <array>
#include <map>
#include <utility>

#include "ops/cpu/scratch.h"

namespace lockstep::ops::cpu {

// Copies of weights in the layouts that products want. Each is made once for each version of the
// weights, and so once a step, however many micro-batches or time steps read it.
class PackedWeights {
 public:
  struct Copy {
    Bytes bytes;
    bool is_stale;  // If set, the caller must fill `bytes`.
    DType& type;    // For a caller that chooses the type as it fills them.
  };

  // Tells apart the copies of one matrix.
  enum class Use {
    kPlain,
    kTransposed,
    kPlainInLastTile,
    kTransposedInLastTile,
    kWidened,
    kPanels
  };

  // Whatever else decides the layout of a copy, such as the sizes of its blocks.
  using Cuts = std::array<Index, 2>;

  // Version 0 is not cached: its copy lasts only until the next call with the same `use`.
  Copy find(const ConstTensor& weights, Index version, Use use, Cuts cuts, Index bytes) {
    Entry& entry = entries_[{version == 0 ? nullptr : weights.data, use}];
    const std::pair contents(version, cuts);
    const bool is_stale = std::exchange(entry.contents, contents) != contents || version == 0;
    return {entry.memory.take<std::byte>(bytes), is_stale, entry.type};
  }

 private:
  struct Entry {
    std::pair<Index, Cuts> contents{};
    Scratch memory;
    DType type = DType::kFp32;
  };

  std::map<std::pair<const void*, Use>, Entry> entries_;
};

}  // namespace lockstep::ops::cpu
