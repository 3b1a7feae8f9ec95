#pragma once

#include <optional>
#include <vector>

#include "ops/random.h"

namespace lockstep {

// Some of a file's samples. A file that is read in blocks is shuffled in two stages, so that few
// blocks are needed at a time: the blocks, and then the samples within each window of them.
class Subset {
 public:
  // All of them. A block of 0 stands for a file whose samples can be read in any order.
  explicit Subset(Index samples, Index block = 0, Index blocks_in_window = 1);

  Index size() const { return starts_.back(); }
  Index in_file(Index sample) const;

  // `count` samples at random, from each block its share, and the rest.
  std::pair<Subset, Subset> split(Key key, Index count) const;

  // The sample at a place of a random order.
  Index shuffled(Key key, Index place) const;

  // With no key, these go through the file from its start.
  Index window_at(std::optional<Key> key, Index place) const;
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
  std::vector<Range> parts_;   // Of each block's own random order.
  std::vector<Index> starts_;  // The first sample of each block, and the size.
  mutable Order latest_;
};

}  // namespace lockstep
