#include "collectives/schedule.h"

#include <numeric>

#include "collectives/schedules/builder.h"

namespace lockstep {
namespace schedules {
namespace {

Contributors contributors_in(int turn, const Method& method, int ranks) {
  return {std::min(ranks, method.shards(ranks) - turn * ranks), turn * ranks};
}

Owners owners_in(const Builder& builder, Chunking chunking) {
  return [=, whole = builder.range(), size = builder.size()](int member) {
    return chunking.chunk(whole, member, size);
  };
}

void reduce_scatter(Builder& builder, const Method& method, int turn) {
  const int ranks = builder.size();
  const Owners owners = owners_in(builder, method.chunking);
  reduce_direct(builder, owners, contributors_in(turn, method, ranks));
  if (takes_one_hop(method, ranks) || turn + 1 < method.turns(ranks)) return;
  // An allreduce would encode the sum to send it on, and these must be the same bits.
  const Range mine = owners(builder.me());
  builder.replace(mine, builder.encoded(kOutputSlot, mine, kSumOrigin));
}

void allreduce(Builder& builder, const Method& method, int turn) {
  const int ranks = builder.size();
  const Contributors contributors = contributors_in(turn, method, ranks);
  const bool ordered = sums_in_shard_order(method, ranks);
  const bool last = turn + 1 == method.turns(ranks);

  if (takes_one_hop(method, ranks)) {
    reduce_direct(
        builder, [&](int /*member*/) { return builder.range(); }, contributors);
  } else if (method.algorithm == Algorithm::kButterfly && !ordered) {
    allreduce_butterfly(builder);
  } else if (method.algorithm == Algorithm::kTree) {
    int end = builder.round();
    for (int tree = 0; tree < kTrees; ++tree) {
      Builder half = builder.narrowed(tree_half(builder.range(), tree));
      if (ordered) {
        reduce_direct(half, tree_owners(half, tree), contributors);
        if (last) distribute_tree(half, tree);
      } else {
        allreduce_tree(half, tree);
      }
      end = half.round();
    }
    builder.next_round(end - builder.round());
  } else {
    if (ordered) {
      reduce_direct(builder, even_owners(builder), contributors);
    } else {
      reduce_ring(builder);
    }
    if (!last) return;
    if (method.algorithm == Algorithm::kRing) {
      distribute_ring(builder);
    } else {
      distribute_direct(builder, even_owners(builder));
    }
  }
}

// The root scatters the chunks, and an all-gather follows, so no rank sends the vector to all.
void broadcast(Builder& builder, int root) {
  const Owners owners = even_owners(builder);
  if (builder.me() != root) builder.receive(root, kOutputSlot, owners(builder.me()));
  for (int member = 0; builder.me() == root && member < builder.size(); ++member) {
    if (member != root) builder.send(member, kOutputSlot, owners(member));
  }
  builder.next_round();
  distribute_direct(builder, owners);
}

}  // namespace
}  // namespace schedules

Index Schedule::bytes_sent() const {
  Index bytes = 0;
  for (const Round& round : rounds) {
    for (const Transfer& send : round.sends) {
      bytes += encoded_bytes(codec_of(send.slot), send.range.size());
    }
  }
  return bytes;
}

Schedule make_schedule(const Method& method, const Topology& topology, int rank, Index length,
                       int turn) {
  Schedule schedule;
  if (method.algorithm == Algorithm::kHierarchical) {
    schedules::allreduce_hierarchical(schedule, topology, rank, {0, length}, method);
    return schedule;
  }
  std::vector<int> everyone(topology.ranks());
  std::iota(everyone.begin(), everyone.end(), 0);
  schedules::Builder builder(schedule, std::move(everyone), rank, {0, length}, method.codec);
  switch (method.collective) {
    case Collective::kAllreduce: schedules::allreduce(builder, method, turn); break;
    case Collective::kReduceScatter: schedules::reduce_scatter(builder, method, turn); break;
    case Collective::kAllGather:
      distribute_direct(builder, schedules::owners_in(builder, method.chunking));
      break;
    case Collective::kBroadcast: schedules::broadcast(builder, method.root);
  }
  return schedule;
}

}  // namespace lockstep
