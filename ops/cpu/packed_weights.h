#pragma once

#include <array>
#include <tuple>
#include <utility>

#include "ops/cpu/scratch.h"

namespace lockstep::ops::cpu {

// Holds the weights that were last packed for a product or convolution, which the time steps of an
// LSTM then share. A copy of every matrix would save little time, and cost as much as the model.
class PackedWeights {
 public:
  static constexpr Index kMostValues = Index{1} << 22;  // A product packs larger ones in strips.

  struct Copy {
    Bytes bytes;
    bool is_stale;  // If set, the caller must fill `bytes`.
  };

  // Whatever else decides the layout of a copy, such as the sizes of its blocks.
  using Layout = std::array<Index, 3>;

  // Version 0 is never found again. A convolution's last tile may need a `spare` beside the first.
  Copy find(const ConstTensor& weights, Index version, Layout layout, Index bytes,
            bool spare = false) {
    Entry& entry = entries_[spare ? 1 : 0];
    const Contents contents(weights.data, version, layout);
    const bool is_stale = std::exchange(entry.contents, contents) != contents || version == 0;
    return {entry.memory.take<std::byte>(bytes), is_stale};
  }

 private:
  using Contents = std::tuple<const void*, Index, Layout>;

  struct Entry {
    Contents contents;
    Scratch memory;
  };

  std::array<Entry, 2> entries_;
};

}  // namespace lockstep::ops::cpu
