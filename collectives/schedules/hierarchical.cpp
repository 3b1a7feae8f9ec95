#include "collectives/schedules/builder.h"

namespace lockstep::schedules {
namespace {

void allreduce_between_nodes(Builder& builder, Codec codec) {
  if (builder.size() <= 2) {
    reduce_direct(builder, [&](int /*member*/) { return builder.range(); }, {builder.size()});
  } else if (is_below_16_bits(codec)) {
    reduce_direct(builder, even_owners(builder), {builder.size()});
    distribute_direct(builder, even_owners(builder));
  } else {
    reduce_ring(builder);
    distribute_ring(builder);
  }
}

}  // namespace

// The vector has as many slices as the smallest node has ranks. Further ranks of a larger node add
// their values, but own no slice.
void allreduce_hierarchical(Schedule& schedule, const Topology& topology, int rank, Range whole,
                            const Method& method) {
  const Codec codec = method.codec;
  std::vector<std::vector<int>> nodes(topology.nodes());
  for (int other = 0; other < topology.ranks(); ++other)
    nodes[topology.node_of[other]].push_back(other);
  const int slices =
      static_cast<int>(std::ranges::min_element(nodes, {}, &std::vector<int>::size)->size());
  const Owners owners = [&](int member) {
    return member < slices ? piece_of(whole, member, slices, kBlock) : Range{};
  };
  const int node = topology.node_of[rank];
  const int local_rank = topology.local_rank(rank);

  Builder inside(schedule, nodes[node], local_rank, whole, Codec::kFp32);
  reduce_direct(inside, owners, {inside.size()});
  if (nodes.size() > 1) {
    std::vector<int> peers(nodes.size());
    std::ranges::transform(nodes, peers.begin(),
                           [&](const auto& ranks) { return ranks[local_rank % slices]; });
    Builder between(schedule, peers, node, owners(local_rank), codec, kOutputSlot, inside.round());
    allreduce_between_nodes(between, codec);
    inside.next_round(between.round() - inside.round());
  }
  if (method.collective == Collective::kAllreduce) distribute_direct(inside, owners);
}

}  // namespace lockstep::schedules
