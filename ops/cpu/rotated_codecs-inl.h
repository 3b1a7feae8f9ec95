// One block of the codecs of 1, 2 and 4 bits. Highway includes this once for each target.
#if defined(LOCKSTEP_CPU_ROTATED_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_ROTATED_CODECS_INL_H
#undef LOCKSTEP_CPU_ROTATED_CODECS_INL_H
#else
#define LOCKSTEP_CPU_ROTATED_CODECS_INL_H
#endif

#include <cmath>

#include "ops/codec_ops.h"
#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {

#include "ops/math/levels.inl"

// Lookup tables for each byte of a bit plane, for vectors of eight lanes without mask registers.
struct ByteTables {
  constexpr ByteTables() {
    for (unsigned byte = 0; byte < 256; ++byte) {
      for (unsigned lane = 0; lane < 8; ++lane) {
        signs[byte][lane] = ((byte >> lane) & 1) != 0 ? -0.0F : 0.0F;
        for (unsigned other = 0; other < 8; ++other) {
          transformed[byte][lane] +=
              ((std::popcount(lane & other) + (byte >> other)) & 1) != 0 ? -1.0F : 1.0F;
        }
      }
    }
  }

  alignas(32) float signs[256][8] = {};
  alignas(32) float transformed[256][8] = {};  // The Hadamard transform of the byte's signs.
};
constexpr ByteTables kByteTables;

// One bit for each value of a block.
class Plane {
 public:
  static constexpr Index kBytes = kBlock / 8;

  HWY_INLINE Plane() : bytes_{} {}
  HWY_INLINE explicit Plane(const std::byte* wire) : bytes_{} {
    std::memcpy(bytes_.data(), wire, kBytes);
  }
  HWY_INLINE Plane(Key key, Index block, int round) : bytes_{} {
    for (int word = 0; word < kBlock / 64; ++word) {
      const std::uint64_t flips = rotation_flips(key, block, round, word);
      std::memcpy(&bytes_[word * sizeof(flips)], &flips, sizeof(flips));
    }
  }

  HWY_INLINE FloatMask get(Index offset) const {
    if constexpr (kLanes >= 8) return hn::LoadMaskBits(kFloats, &bytes_[offset / 8]);
    const std::array<std::uint8_t, 8> bits{
        static_cast<std::uint8_t>(bytes_[offset / 8] >> (offset % 8))};
    return hn::LoadMaskBits(kFloats, bits.data());
  }

  // Offsets must come in rising order.
  HWY_INLINE void put(Index offset, FloatMask mask) {
    if constexpr (kLanes >= 8) {
      hn::StoreMaskBits(kFloats, mask, &bytes_[offset / 8]);
    } else {
      std::array<std::uint8_t, 8> bits{};
      hn::StoreMaskBits(kFloats, mask, bits.data());
      bytes_[offset / 8] |= bits[0] << (offset % 8);
    }
  }

  HWY_INLINE Real flip(Index offset, Real value) const {
    if constexpr (kLanes == 8)
      return hn::Xor(value.v, hn::Load(kFloats, kByteTables.signs[byte(offset)]));
    return select(get(offset), -value, value);
  }
  HWY_INLINE std::uint8_t byte(Index offset) const {
    return bytes_[static_cast<size_t>(offset) / 8];
  }
  HWY_INLINE void write(std::byte* wire) const { std::memcpy(wire, bytes_.data(), kBytes); }

 private:
  std::array<std::uint8_t, kBytes + 8> bytes_;  // Highway may touch 8 bytes for a mask.
};

// The levels of the Walsh-Hadamard transform whose pairs lie inside one vector. The product with
// 1 or -1 is exact, so it makes no difference whether MulAdd fuses.
template <int kStride = 1>
HWY_INLINE Real butterflies_within(Real value) {
  if constexpr (kStride >= kLanes) {
    return value;
  } else {
    const auto lane = hn::Iota(kWords, 0);
    const auto stride = hn::Set(kWords, kStride);
    const Real sign = select(hn::RebindMask(kFloats, hn::TestBit(lane, stride)), -1.0F, 1.0F);
    FloatVector partner;
#if HWY_TARGET == HWY_AVX2  // Fixed shuffles are faster there.
    if constexpr (kStride == 1) partner = hn::Shuffle2301(value.v);
    if constexpr (kStride == 2) partner = hn::Shuffle1032(value.v);
    if constexpr (kStride == 4) partner = hn::SwapAdjacentBlocks(value.v);
#else
    partner = hn::TableLookupLanes(value.v, hn::IndicesFromVec(kFloats, hn::Xor(lane, stride)));
#endif
    return butterflies_within<2 * kStride>(hn::MulAdd(value.v, sign.v, partner));
  }
}

// The unnormalised transform, from source(at) to sink(at, value), through `scratch`. Each pass does
// up to three levels in registers. Levels run from stride 1 up on every target, so all agree.
// `source` must apply the levels within a vector itself.
template <Index kStride = kLanes, class Source, class Sink>
HWY_INLINE void hadamard(const Source& source, float* scratch, const Sink& sink) {
  constexpr Index kRadix = std::min<Index>(8, kBlock / kStride);
  constexpr bool kLast = kStride * kRadix == kBlock;
  for (Index group = 0; group < kBlock; group += kStride * kRadix) {
    for (Index first = group; first < group + kStride; first += kLanes) {
      Real values[kRadix];  // std::array's members lack the target attribute.
#pragma GCC unroll 8
      for (Index i = 0; i < kRadix; ++i) {
        const Whole at{first + i * kStride};
        values[i] = kStride == kLanes ? source(at) : at.load(scratch);
      }
#pragma GCC unroll 3
      for (Index half = 1; half < kRadix; half *= 2) {
#pragma GCC unroll 8
        for (Index i = 0; i < kRadix; ++i) {
          if ((i & half) != 0) continue;
          const Real sum = values[i] + values[i + half];
          values[i + half] = values[i] - values[i + half];
          values[i] = sum;
        }
      }
#pragma GCC unroll 8
      for (Index i = 0; i < kRadix; ++i) {
        const Whole at{first + i * kStride};
        if constexpr (kLast) {
          sink(at, values[i]);
        } else {
          at.store(scratch, values[i]);
        }
      }
    }
  }
  if constexpr (!kLast) hadamard<kStride * kRadix>(source, scratch, sink);
}

// Two transforms with random flips between them: the middle of both rotation and inverse.
template <class Source, class Sink>
HWY_INLINE void hadamard_twice(const Source& source, const Plane& flips, const Sink& sink) {
  HWY_ALIGN std::array<float, kBlock> scratch;
  hadamard(source, scratch.data(), [&](Whole at, Real value) HWY_ATTR {
    at.store(scratch.data(), flips.flip(at.offset, value));
  });
  hadamard([&](Whole at) HWY_ATTR { return butterflies_within(at.load(scratch.data())); },
           scratch.data(), sink);
}

template <int kBits>
HWY_INLINE void encode_rotated(const float* values, Key key, Index block, std::byte* wire) {
  const Plane flips(key, block, 0);
  HWY_ALIGN std::array<float, kBlock> rotated;
  hadamard_twice(
      [&](Whole at) HWY_ATTR { return butterflies_within(flips.flip(at.offset, at.load(values))); },
      Plane(key, block, 1),
      [&](Whole at, Real value) HWY_ATTR { at.store(rotated.data(), value); });
  const auto sum_of = [&](const auto& term) HWY_ATTR {
    WideSum sum;
    for (Index group = 0; group < kBlock; group += WideSum::kWidth) {
#pragma GCC unroll 8
      for (Index i = 0; i < WideSum::kWidth; i += kLanes) {
        sum.add(i, term(group, Whole{i}, Whole{group + i}.load(rotated.data())));
      }
    }
    return sum.total();
  };
  const float squares =
      sum_of([](Index /*group*/, Whole /*at*/, Real value) HWY_ATTR { return value * value; });
  const float deviation = std::sqrt(squares / kBlock);
  Plane planes[kBits];
  const float times_levels = sum_of([&](Index group, Whole at, Real value) HWY_ATTR {
    return value * quantize<kBits>(value - dither(at.indices(), deviation), deviation,
                                   [&](int plane, FloatMask bits)
                                       HWY_ATTR { planes[plane].put(group + at.offset, bits); });
  });
  const float scale = rotated_scale(squares, times_levels);
  std::memcpy(wire, &scale, sizeof(scale));
  for (int i = 0; i < kBits; ++i) planes[i].write(wire + sizeof(scale) + i * Plane::kBytes);
}

template <int kBits, class Sink>
HWY_INLINE void decode_rotated(const std::byte* wire, Key key, Index block, const Sink& sink) {
  float scale = 0;
  std::memcpy(&scale, wire, sizeof(scale));
  Plane planes[kBits];
  for (int i = 0; i < kBits; ++i) planes[i] = Plane(wire + sizeof(scale) + i * Plane::kBytes);
  const Plane flips(key, block, 0);
  hadamard_twice(
      [&](Whole at) HWY_ATTR {
        if constexpr (kBits == 1 && kLanes == 8)
          return Whole{0}.load(kByteTables.transformed[planes[0].byte(at.offset)]);
        return butterflies_within(
            level_of<kBits>([&](int plane) HWY_ATTR { return planes[plane].get(at.offset); }));
      },
      Plane(key, block, 1),
      [&](Whole at, Real value) HWY_ATTR { sink(at, value * flips.flip(at.offset, scale)); });
}

}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
