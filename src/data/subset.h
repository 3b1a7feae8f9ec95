#pragma once

#include <optional>
#include <vector>

#include "ops/random.h"

namespace lockstep {

// Some of a file's samples. A file that is read in blocks is shuffled in two stages, so that few
// blocks are needed at a time: the blocks, and then the samples within each window of them.
class Subset {
 public:
  // Selects all samples. A `block` of 0 stands for a file that allows random access.
  explicit Subset(Index samples, Index block = 0, Index blocks_in_window = 1);

  Index size() const { return starts_.back(); }
  Index in_file(Index sample) const;

  // Splits into `count` random samples, drawn evenly from all blocks, and the rest.
  std::pair<Subset, Subset> split(Key key, Index count) const;

  // Returns the sample at a position of the random order that `key` selects.
  Index shuffled(Key key, Index position) const;

  // With no key, these two use the file's own order.
  Index window_at(std::optional<Key> key, Index position) const;
  std::vector<Range> file_ranges(std::optional<Key> key, Range windows) const;

 private:
  struct Order {
    std::optional<Key> key;
    std::vector<Index> blocks;
    std::vector<Index> starts;
  };

  Index blocks() const { return std::ssize(parts_); }
  Range file_range(Index block) const;
  const Order& order(std::optional<Key> key) const;
  void count_starts();

  Index samples_;
  Index block_;
  Index window_;
  std::optional<Key> split_key_;
  std::vector<Range> parts_;   // Which range of each block's permutation is in the subset.
  std::vector<Index> starts_;  // The first sample of each block, and the size.
  mutable Order latest_;
};

}  // namespace lockstep
