#include "collectives/method.h"

#include <bit>
#include <numbers>

namespace lockstep {

// A quantiser that loses a share D of the power, scaled up to have no bias, adds D / (1 - D).
double codec_noise(Codec codec) {
  switch (codec) {
    case Codec::kOneBit: return std::numbers::pi / 2 - 1;
    case Codec::kTwoBit: return 0.1175 / (1 - 0.1175);
    case Codec::kFourBit: return 0.0101 / (1 - 0.0101);  // With the dither, which shows only here.
    default: return 0;
  }
}

// Each encoding adds noise in proportion to its input: a shard or a node's sum, and then the total.
NormCorrection norm_correction(const Method& method, const Topology& topology) {
  const double noise = codec_noise(method.codec);
  const int ranks = topology.ranks();
  if (method.algorithm != Algorithm::kHierarchical)
    return {takes_one_hop(method, ranks) ? 1 : 1 / (1 + noise), noise};
  if (topology.nodes() == 1) return {};
  // Nobody measures the nodes' sums, so take all pairs of shards to be alike in their correlation.
  double pairs_inside = 0;
  for (int rank = 0; rank < ranks; ++rank) pairs_inside += topology.local_rank(rank);
  const double inside = pairs_inside / (0.5 * ranks * (ranks - 1));
  const double growth = 1 + noise * inside;
  return {(topology.nodes() == 2 ? 1 : 1 / (1 + noise)) / growth, noise * (1 - inside) / growth};
}

bool sums_in_shard_order(const Method& method, int ranks) {
  if (!takes_shards(method.algorithm)) return ranks == 1;
  return method.algorithm == Algorithm::kDirect || method.fixed_shards > 0 || ranks == 1 ||
         is_below_16_bits(method.codec);
}

bool takes_one_hop(const Method& method, int ranks) {
  return method.shards(ranks) <= 2 && sums_in_shard_order(method, ranks);
}

bool can_scatter(const Method& method, const Topology& topology) {
  if (method.algorithm == Algorithm::kDirect)
    return topology.nodes() == 1 && method.codec != Codec::kVote;
  return method.algorithm == Algorithm::kHierarchical &&
         std::ranges::all_of(topology.node_of, [&](int node) {
           return std::ranges::count(topology.node_of, node) * topology.nodes() == topology.ranks();
         });
}

std::optional<Objection> objection_to(const Method& method, NativeSum native) {
  using enum Objection::To;
  if (method.fixed_shards > 0 && !takes_shards(method.algorithm))
    return Objection{kShards, "its order of summing depends on the ranks"};
  if (method.algorithm == Algorithm::kHierarchical && method.codec == Codec::kVote)
    return Objection{kCodec, "votes cannot be counted in stages"};
  if (method.algorithm != Algorithm::kNative) return {};
  if (native == NativeSum::kNone) return Objection{kBackend, "it needs NCCL"};
  if (native == NativeSum::kFp32 && method.codec != Codec::kFp32)
    return Objection{kCodec, "MPI_Allreduce sums only fp32"};
  if (is_below_16_bits(method.codec))
    return Objection{kCodec, "ncclAllReduce sums nothing below 16 bits"};
  return {};
}

namespace {

// Empty where `hierarchical` is not the best.
std::string reason_for_hierarchy(const Method& method, const Topology& topology) {
  if (method.fixed_shards > 0 || method.codec == Codec::kVote ||
      topology.nodes() == topology.ranks())
    return "";
  const bool nvlink = topology.inside == Interconnect::kNvLink;
  if (topology.nodes() == 1) return nvlink ? "NVLink joins all GPUs, so they need no codec" : "";
  if (nvlink) return "NVLink carries fp32 inside a node, and the codec serves between nodes";
  // Sending fp32 over PCIe would cost more than sending a few bits over the network.
  if (topology.inside == Interconnect::kPcie && is_below_16_bits(method.codec)) return "";
  return "ranks that share a node sum there first, and the codec serves between nodes";
}

}  // namespace

Choice choose_algorithm(const Method& method, const Topology& topology, Index length) {
  if (method.algorithm != Algorithm::kAuto) return {method.algorithm, "as asked"};
  const int ranks = topology.ranks();
  if (std::string reason = reason_for_hierarchy(method, topology); !reason.empty()) {
    return {Algorithm::kHierarchical, std::move(reason)};
  }
  if (ranks <= 2) return {Algorithm::kDirect, "two ranks need only one hop"};
  if (topology.nodes() == 1) return {Algorithm::kDirect, "all ranks are on one node"};
  if (sums_in_shard_order(method, ranks)) {
    return {Algorithm::kDirect, "the sum must be taken in shard order"};
  }
  // Beyond this, the many small messages of each rank cost more than the hops that they save.
  constexpr int kMostDirectRanks = 16;
  if (ranks <= kMostDirectRanks)
    return {Algorithm::kDirect, "it takes two hops, and no more bytes than a ring"};
  constexpr Index kSmallMessage = Index{32} << 10;
  if (encoded_bytes(method.codec, length) / ranks < kSmallMessage) {
    const bool pairs_up = std::has_single_bit<unsigned>(ranks) || length <= kLongestSwappedWhole;
    return {pairs_up ? Algorithm::kButterfly : Algorithm::kTree,
            "messages are small, so the number of hops matters most"};
  }
  return {Algorithm::kRing, "messages are large, so bandwidth matters most"};
}

}  // namespace lockstep
