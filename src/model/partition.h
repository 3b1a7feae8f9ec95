#pragma once

#include <vector>

#include "ops/base/types.h"

// How the ranks of a node divide the large matrices, as in ZeRO's first stage (arXiv 1910.02054). A
// value's *owner* keeps its optimizer state and updates it, and then the ranks gather the new
// weights. Everything here is in the layout of Parameters' flat buffers.
namespace lockstep {

// Some ranges of a flat buffer, stored one after the other.
class PackedRanges {
 public:
  void add(Range range);  // They must rise.
  Index size() const { return size_; }
  Range place_of(Range range) const;  // It must lie within one of them.
  std::vector<Range> within(Range range) const;
  PackedRanges without(const std::vector<Range>& others) const;  // Those rise too.

 private:
  std::vector<Range> ranges_;
  std::vector<Index> offsets_;
  Index size_ = 0;
};

struct Partition {
  static constexpr int kEveryone = -1;  // Each rank updates its own copy.
  static constexpr int kEvenly = -2;    // Each rank owns a chunk.

  struct Span {
    Range range;
    int owner = kEveryone;  // A member, or one of the above.
  };

  std::vector<Span> spans;  // They rise from 0 with no gaps. What lies past them is everyone's.
  std::vector<int> ranks;   // Of the job, for each member. Empty if nothing is divided.
  int member = 0;           // This rank.
  Index unit = 0;           // Chunks are multiples of this.
  bool scatters = false;    // Only an owner gets the sum of its gradient.
  // Only an owner has fp32 weights. The others have just the working copy of 16 bits.
  bool divides_master = false;

  bool is_on() const { return !ranks.empty(); }
  int members() const { return static_cast<int>(ranks.size()); }
  // Cuts a range by its owners, none of which is kEvenly.
  std::vector<Span> owners_in(Range range) const;
  bool is_everyones(Range range) const;
  PackedRanges held(Index flat_size) const;  // What this rank updates.
};

}  // namespace lockstep
