#pragma once

#include <array>
#include <optional>
#include <string>

#include "collectives/topology.h"
#include "ops/base/text.h"
#include "ops/codec_ops.h"

namespace lockstep {

enum class Algorithm { kAuto, kRing, kTree, kButterfly, kDirect, kHierarchical, kNative };

inline constexpr std::array kAlgorithms{
    Named<Algorithm>{"auto", Algorithm::kAuto},
    Named<Algorithm>{"ring", Algorithm::kRing},
    Named<Algorithm>{"tree", Algorithm::kTree},
    Named<Algorithm>{"butterfly", Algorithm::kButterfly},
    Named<Algorithm>{"direct", Algorithm::kDirect},
    Named<Algorithm>{"hierarchical", Algorithm::kHierarchical},
    Named<Algorithm>{"native", Algorithm::kNative},
};

inline constexpr std::array kCodecs{
    Named<Codec>{"fp32", Codec::kFp32},   Named<Codec>{"fp16", Codec::kFp16},
    Named<Codec>{"bf16", Codec::kBf16},   Named<Codec>{"4bit", Codec::kFourBit},
    Named<Codec>{"2bit", Codec::kTwoBit}, Named<Codec>{"1bit", Codec::kOneBit},
    Named<Codec>{"vote", Codec::kVote},
};

// Up to so many values, the time of a hop matters more than that of the bytes.
constexpr Index kLongestSwappedWhole = 8 * kBlock;

enum class Collective { kAllreduce, kReduceScatter, kAllGather, kBroadcast };

// Who owns what in a reduce-scatter or an all-gather. The vector is cut into segments, which are
// pipelined, and each segment into one chunk for each rank.
struct Chunking {
  Index segment = 0;    // In values. 0 leaves it to the engine, which only an allreduce can do.
  Index unit = kBlock;  // Chunks are multiples of this.

  Range chunk(Range of_segment, int rank, int ranks) const {
    return piece_of(of_segment, rank, ranks, unit);
  }
  auto operator<=>(const Chunking&) const = default;
};

// How a vector is summed. Shard s is worked by rank s % ranks, in turn s / ranks.
struct Method {
  Algorithm algorithm = Algorithm::kDirect;
  Codec codec = Codec::kFp32;
  int fixed_shards = 0;  // 0: one shard for each rank, and the bits may depend on their number.
  Collective collective = Collective::kAllreduce;
  int root = 0;  // Of a broadcast.
  Chunking chunking;

  int shards(int ranks) const { return fixed_shards > 0 ? fixed_shards : ranks; }
  int turns(int ranks) const { return static_cast<int>(ceil_div(shards(ranks), ranks)); }
  auto operator<=>(const Method&) const = default;
};

// The power of the noise that one encoding adds, as a share of the input's.
double codec_noise(Codec codec);

// Encoding a partial sum again would multiply the noise of these.
constexpr bool is_below_16_bits(Codec codec) {
  return block_bytes(codec) < block_bytes(Codec::kBf16);
}

// The squared norm of the true sum is about weight * that of the decoded sum, less noise * the sum
// of the shards' squared norms.
struct NormCorrection {
  double weight = 1;
  double noise = 0;
};
NormCorrection norm_correction(const Method& method, const Topology& topology);

// Whether every shard is encoded once and added in shard order, so that the result does not depend
// on the algorithm or on the number of ranks.
bool sums_in_shard_order(const Method& method, int ranks);

// Whether ranks swap whole vectors, so that the sum is not encoded again.
bool takes_one_hop(const Method& method, int ranks);

// Whether a reduce-scatter among the ranks of each node can give each chunk the bits of an
// allreduce.
bool can_scatter(const Method& method, const Topology& topology);

constexpr bool takes_shards(Algorithm algorithm) {
  return algorithm != Algorithm::kNative && algorithm != Algorithm::kHierarchical;
}

// What the library at hand can sum in the memory of the device.
enum class NativeSum { kNone, kFp32, kHalvesToo };

// Why an algorithm cannot serve, and which of the caller's other choices it conflicts with.
struct Objection {
  enum class To { kShards, kCodec, kBackend } to;
  std::string_view reason;
};
std::optional<Objection> objection_to(const Method& method, NativeSum native);

struct Choice {
  Algorithm algorithm;
  std::string reason;
};

// What `auto` stands for. It is a rule and never a timing, which would change bits between runs.
Choice choose_algorithm(const Method& method, const Topology& topology, Index length);

}  // namespace lockstep
