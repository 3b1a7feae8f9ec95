#include "collectives/method.h"

#include <numbers>

#include "ops/error.h"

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

bool sums_in_shard_order(const Method& method, int ranks) {
  if (method.algorithm == Algorithm::kNative) return ranks == 1;
  // Encoding a partial sum again would multiply the noise of the codecs below 16 bits.
  return method.algorithm == Algorithm::kDirect || method.fixed_shards > 0 || ranks == 1 ||
         block_bytes(method.codec) < block_bytes(Codec::kBf16);
}

bool takes_one_hop(const Method& method, int ranks) {
  return method.shards(ranks) <= 2 && sums_in_shard_order(method, ranks);
}

void check_method(const Method& method) {
  if (method.algorithm != Algorithm::kNative) return;
  if (method.fixed_shards > 0) {
    refuse(
        "--allreduce native cannot be used with --shards: the library picks its own order of "
        "summing. Use ring, tree or direct.");
  }
  if (method.codec != Codec::kFp32) {
    refuse(
        "--allreduce native cannot be used with --codec {}: MPI_Allreduce sums only fp32. Use "
        "--codec fp32, or ring, tree or direct.",
        name_in(kCodecs, method.codec));
  }
}

Choice choose_algorithm(const Method& method, const Topology& topology, Index length) {
  if (method.algorithm != Algorithm::kAuto) return {method.algorithm, "as asked"};
  const int ranks = topology.ranks();
  if (ranks <= 2) return {Algorithm::kDirect, "two ranks need only one hop"};
  if (topology.nodes() == 1) return {Algorithm::kDirect, "all ranks are on one node"};
  if (sums_in_shard_order(method, ranks)) {
    return {Algorithm::kDirect, "the sum must be taken in shard order"};
  }
  constexpr Index kSmallMessage = Index{32} << 10;
  if (encoded_bytes(method.codec, length) / ranks < kSmallMessage) {
    return {Algorithm::kTree, "messages are small, so the number of hops matters most"};
  }
  return {Algorithm::kRing, "messages are large, so bandwidth matters most"};
}

}  // namespace lockstep
