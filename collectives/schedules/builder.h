#pragma once

#include <functional>
#include <vector>

#include "collectives/schedule.h"

namespace lockstep::schedules {

// Writes the part of a schedule in which some ranks, its *members*, work on one range with one
// codec. Empty ranges are dropped, and fp32 values travel straight from and to the caller's memory.
class Builder {
 public:
  Builder(Schedule& schedule, std::vector<int> members, int me, Range range, Codec codec,
          int source = kInputSlot, int first_round = 0);

  int size() const { return static_cast<int>(members_.size()); }
  int me() const { return me_; }
  Range range() const { return range_; }
  int source() const { return source_; }
  // Chunks are multiples of this, so that messages start at multiples of 16 bytes.
  Index unit() const { return is_below_16_bits(codec_) ? 4 * kBlock : kBlock; }
  bool exact() const { return codec_ == Codec::kFp32; }

  // The same members and codec, on part of the range, from the current round on.
  Builder narrowed(Range range) const;

  int round() const { return round_; }
  void next_round(int count = 1);

  int new_slot(Range range, int origin);
  // A slot that holds `range` of the input or output, ready to send.
  int encoded(int plain, Range range, int origin);
  // Where the finished sum of the whole range is collected.
  int result_slot();

  void encode(int plain, Range range, int slot);
  void sum(Range range, int addend, const std::vector<int>& terms);
  // Puts the decoded form of a slot in the output.
  void replace(Range range, int slot);
  void send(int member, int slot, Range range);
  void receive(int member, int slot, Range range);

 private:
  Round& current() { return schedule_.rounds[round_]; }

  Schedule& schedule_;
  std::vector<int> members_;
  int me_;
  Range range_;
  Codec codec_;
  int source_;
  int round_ = 0;
};

// The range for which each member takes the sum.
using Owners = std::function<Range(int member)>;

// Even chunks of whole blocks, in the order of the members.
Owners even_owners(const Builder& builder);

// Which members have a shard to add in this turn: the first `count`.
struct Contributors {
  int count;
  int first_shard = 0;
};

// Each owner adds its chunk of every contribution to its output, in the order of the members.
void reduce_direct(Builder& builder, const Owners& owners, Contributors contributors);
void distribute_direct(Builder& builder, const Owners& owners);

void reduce_ring(Builder& builder);
void distribute_ring(Builder& builder);

// Two binary trees each carry one half. A rank that is inside one tree is a leaf of the other.
constexpr int kTrees = 2;
Range tree_half(Range whole, int tree);
void allreduce_tree(Builder& builder, int tree);
Owners tree_owners(const Builder& builder, int tree);
void distribute_tree(Builder& builder, int tree);

// Recursive halving and doubling, or for a short fp32 vector doubling alone: the fewest messages.
void allreduce_butterfly(Builder& builder);

// fp32 inside each node, and the codec between nodes.
void allreduce_hierarchical(Schedule& schedule, const Topology& topology, int rank, Range whole,
                            Codec codec);

}  // namespace lockstep::schedules
