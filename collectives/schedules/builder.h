#pragma once

#include <functional>
#include <vector>

#include "collectives/schedule.h"

namespace lockstep::schedules {

// Builds the part of a schedule in which some ranks, its *members*, work on one range with one
// codec. Empty ranges are dropped, and fp32 is sent and received in the caller's own buffers.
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
  bool is_lossless() const { return codec_ == Codec::kFp32; }

  // Returns a builder with the same members, codec and current round, for part of the range.
  Builder narrowed(Range range) const;

  int round() const { return round_; }
  void next_round(int count = 1);

  int new_slot(Range range, int origin);
  // Returns a slot with `range` of `plain` (the input or output slot) encoded, ready to send.
  int encoded(int plain, Range range, int origin);
  // Returns a slot in which to collect the finished sum of the whole range.
  int result_slot();

  void encode(int plain, Range range, int slot);
  void sum(Range range, int addend, const std::vector<int>& terms);
  // Decodes a slot into the output, overwriting what is there.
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

// Maps each member to the chunk that it reduces.
using Owners = std::function<Range(int member)>;

// Gives the members equal chunks of whole codec blocks, in order.
Owners even_owners(const Builder& builder);

// The first `count` members contribute a gradient shard each, numbered from `first_shard`.
struct Contributors {
  int count;
  int first_shard = 0;
};

// Reduce-scatter: each owner sums its chunk of all contributions, in the order of the members.
void reduce_direct(Builder& builder, const Owners& owners, Contributors contributors);
void distribute_direct(Builder& builder, const Owners& owners);

void reduce_ring(Builder& builder);
void distribute_ring(Builder& builder);

// Double binary tree: each carries half the data, and one's inner nodes are the other's leaves.
constexpr int kTrees = 2;
Range tree_half(Range whole, int tree);
void allreduce_tree(Builder& builder, int tree);
Owners tree_owners(const Builder& builder, int tree);
void distribute_tree(Builder& builder, int tree);

// Recursive halving and doubling. A short fp32 vector only doubles, which takes fewest messages.
void allreduce_butterfly(Builder& builder);

// Sends fp32 inside each node, and uses the codec only between nodes. As a reduce-scatter, it
// leaves each node's ranks a chunk each.
void allreduce_hierarchical(Schedule& schedule, const Topology& topology, int rank, Range whole,
                            const Method& method);

}  // namespace lockstep::schedules
