#pragma once

#include <cstdint>

#include "ops/base/types.h"

namespace lockstep {

// A counter-based generator: every number is a pure function of a key and a counter. The mixer is
// SplitMix64's (Steele, Lea and Flood, 2014).
class Key {
 public:
  Key() = default;
  constexpr explicit Key(std::uint64_t state) : state_(state) {}

  constexpr std::uint64_t bits(std::uint64_t counter) const {
    return mix(state_ + (counter + 1) * 0x9e3779b97f4a7c15ULL);
  }

  // Derives an independent key, for example for one step, shard or layer.
  constexpr Key with(Index label) const { return Key(mix(bits(label) ^ 0x5851f42d4c957f2dULL)); }

  // In [0, 1).
  constexpr float uniform(std::uint64_t counter) const {
    return static_cast<float>(bits(counter) >> 40) * 0x1p-24F;
  }

  bool operator==(const Key&) const = default;

 private:
  static constexpr std::uint64_t mix(std::uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
  }

  std::uint64_t state_ = 0;
};

// Resumed runs depend on these numbers: add to them, never renumber.
enum class Purpose {
  kWeights = 1,
  kOrder = 2,
  kDropout = 3,
  kCodec = 4,
  kSplit = 5,
  kGenerate = 6
};

constexpr Key key_for(std::uint64_t seed, Purpose purpose) {
  return Key(Key(seed).bits(0)).with(static_cast<Index>(purpose));
}

// A random order of 0 .. size-1 that needs no table: a Feistel network over the next power of
// four, applied again until the result is in range.
class Permutation {
 public:
  constexpr Permutation(Key key, Index size) : key_(key), size_(size) {
    while ((Index{1} << (2 * half_bits_)) < size) ++half_bits_;
  }

  constexpr Index operator[](Index position) const {
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    std::uint64_t value = position;
    do {
      for (std::uint64_t round = 0; round < kRounds; ++round) {
        const std::uint64_t low = value & mask;
        const std::uint64_t high =
            (value >> half_bits_) ^ (key_.bits(low * kRounds + round) & mask);
        value = (low << half_bits_) | high;
      }
    } while (static_cast<Index>(value) >= size_);
    return static_cast<Index>(value);
  }

 private:
  static constexpr std::uint64_t kRounds = 8;
  Key key_;
  Index size_;
  int half_bits_ = 2;  // Narrower halves do not mix evenly.
};

}  // namespace lockstep
