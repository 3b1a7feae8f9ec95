// A codec's block of 512 values in the registers of one warp. Part p of a lane holds the four
// values from 128 * p + 4 * lane on, so each part is one coalesced access.
#pragma once

#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {

constexpr int kLanes = kFloatLanes;
using Real = Reals<kLanes>;
using Word = Words<kLanes>;
using Mask = Real::Mask;

constexpr int kPartValues = kWarp * kLanes;
constexpr int kParts = kBlock / kPartValues;

struct WarpBlock {
  Real parts[kParts];
};

template <class Body>
LOCKSTEP_LANES void for_parts(const Body& body) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) body(part);
}

LOCKSTEP_LANES int place_of(int part) { return part * kPartValues + lane() * kLanes; }

LOCKSTEP_LANES Mask mask_of(std::uint32_t bits) {
  return lanes<kLanes>([&](int i) { return ((bits >> i) & 1) != 0; });
}

LOCKSTEP_LANES Mask plane_bits(const std::uint32_t* plane, int part) {
  return mask_of(plane[place_of(part) / 32] >> (place_of(part) % 32));
}

LOCKSTEP_LANES Mask random_bits(Key key, Index block, int round, int part) {
  const int offset = place_of(part);
  return mask_of(
      static_cast<std::uint32_t>(rotation_flips(key, block, round, offset / 64) >> (offset % 64)));
}

LOCKSTEP_LANES void flip(WarpBlock& values, Key key, Index block, int round) {
  for_parts([&](int part) {
    Real& own = values.parts[part];
    own = select(random_bits(key, block, round, part), -own, own);
  });
}

// Gathers a bit plane with __ballot_sync. Lane w, below kPlaneWords, ends up with word w.
class PlaneWriter {
 public:
  LOCKSTEP_LANES void put(int part, Mask bits) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const std::uint32_t ballot = __ballot_sync(kAllLanes, bits.v[i]);
      if (lane() / kLanes == part) bytes_ |= ((ballot >> (lane() % kLanes * 8)) & 0xff) << (8 * i);
    }
  }

  // A word holds the values of eight lanes: a byte of each ballot, interleaved.
  LOCKSTEP_LANES void write(std::uint32_t* plane) const {
    std::uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      std::uint32_t spread = (bytes_ >> (8 * i)) & 0xff;
      spread = (spread | (spread << 12)) & 0x000f000f;
      spread = (spread | (spread << 6)) & 0x03030303;
      spread = (spread | (spread << 3)) & 0x11111111;
      word |= spread << i;
    }
    if (lane() < kPlaneWords) plane[lane()] = word;
  }

 private:
  std::uint32_t bytes_ = 0;  // This lane's byte of each ballot.
};

template <class T>
LOCKSTEP_LANES void butterfly(T& low, T& high) {
  const T sum = low + high;
  high = low - high;
  low = sum;
}

template <class T>
LOCKSTEP_LANES void two_levels(T (&values)[4]) {
  butterfly(values[0], values[1]);
  butterfly(values[2], values[3]);
  butterfly(values[0], values[2]);
  butterfly(values[1], values[3]);
}

// The unnormalised Walsh-Hadamard transform. Levels run from stride 1 up, as on the CPU, so the
// bits are the same.
LOCKSTEP_LANES void hadamard(WarpBlock& values) {
  for_parts([&](int part) { two_levels(values.parts[part].v); });
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Mask is_high = (lane() & distance) != 0;
    for_parts([&](int part) {
      Real& own = values.parts[part];
      own = swap_lanes(own, distance) + select(is_high, -own, own);
    });
  }
  two_levels(values.parts);
}

// The sum of term(part) over the block, in the order of the CPU's WideSum: 64 running totals, which
// are then folded in halves.
template <class Term>
LOCKSTEP_LANES float sum_of_block(const Term& term) {
  constexpr int kHalf = kWarp / 2;
  const Mask is_high = lane() >= kHalf;
  Real totals = 0.0F;
  for_parts([&](int part) {
    const Real own = term(part);
    const Real other = swap_lanes(own, kHalf);
    totals = (totals + select(is_high, other, own)) + select(is_high, own, other);
  });
#pragma unroll
  for (int distance = kHalf / 2; distance > 0; distance /= 2)
    totals = totals + swap_lanes(totals, distance);
  return sum_of_lanes(totals);
}

}  // namespace lockstep::ops::cuda
