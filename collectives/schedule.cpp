#include "collectives/schedule.h"

#include <numeric>

#include "collectives/schedules/stage.h"

namespace lockstep {
namespace schedules {
namespace {

void allreduce(Stage& stage, const Method& method, int pass) {
  const int ranks = stage.size();
  const Contributors contributors{std::min(ranks, method.shards(ranks) - pass * ranks),
                                  pass * ranks};
  const bool ordered = sums_in_shard_order(method, ranks);
  const bool last = pass + 1 == method.passes(ranks);

  if (takes_one_hop(method, ranks)) {
    reduce_direct(
        stage, [&](int /*member*/) { return stage.range(); }, contributors);
  } else if (method.algorithm == Algorithm::kButterfly && !ordered) {
    allreduce_butterfly(stage);
  } else if (method.algorithm == Algorithm::kTree) {
    int end = stage.round();
    for (int tree = 0; tree < kTrees; ++tree) {
      Stage half = stage.narrowed(tree_half(stage.range(), tree));
      if (ordered) {
        reduce_direct(half, tree_owners(half, tree), contributors);
        if (last) distribute_tree(half, tree);
      } else {
        allreduce_tree(half, tree);
      }
      end = half.round();
    }
    stage.next_round(end - stage.round());
  } else {
    if (ordered) {
      reduce_direct(stage, even_owners(stage), contributors);
    } else {
      reduce_ring(stage);
    }
    if (!last) return;
    if (method.algorithm == Algorithm::kRing) {
      distribute_ring(stage);
    } else {
      distribute_direct(stage, even_owners(stage));
    }
  }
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
                       int pass) {
  Schedule schedule;
  if (method.algorithm == Algorithm::kHierarchical) {
    schedules::allreduce_hierarchical(schedule, topology, rank, {0, length}, method.codec);
    return schedule;
  }
  std::vector<int> everyone(topology.ranks());
  std::iota(everyone.begin(), everyone.end(), 0);
  schedules::Stage stage(schedule, std::move(everyone), rank, {0, length}, method.codec);
  schedules::allreduce(stage, method, pass);
  return schedule;
}

}  // namespace lockstep
