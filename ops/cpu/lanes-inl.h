// The vector types that ops/math/ is written in. Highway includes this once for each target.
#if defined(LOCKSTEP_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_LANES_INL_H
#undef LOCKSTEP_CPU_LANES_INL_H
#else
#define LOCKSTEP_CPU_LANES_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <array>
#include <cstring>

#include "ops/tensor.h"

#undef LOCKSTEP_LANES
#define LOCKSTEP_LANES HWY_INLINE HWY_MAYBE_UNUSED
#undef LOCKSTEP_LAMBDA
#define LOCKSTEP_LAMBDA HWY_ATTR

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr Index kWidest = 16;
using FloatTag = hn::CappedTag<float, kWidest>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using FloatVector = hn::Vec<FloatTag>;
using FloatMask = hn::Mask<FloatTag>;
constexpr FloatTag kFloats;
constexpr WordTag kWords;
constexpr Index kLanes = hn::MaxLanes(kFloats);

struct Real {
  HWY_INLINE Real() : v(hn::Zero(kFloats)) {}
  HWY_INLINE Real(FloatVector vector) : v(vector) {}
  HWY_INLINE Real(float value) : v(hn::Set(kFloats, value)) {}
  FloatVector v;
};

struct Word {
  HWY_INLINE Word(hn::Vec<WordTag> vector) : v(vector) {}
  HWY_INLINE Word(std::uint32_t value) : v(hn::Set(kWords, value)) {}
  hn::Vec<WordTag> v;
};

LOCKSTEP_LANES Real operator+(Real a, Real b) { return hn::Add(a.v, b.v); }
LOCKSTEP_LANES Real operator-(Real a, Real b) { return hn::Sub(a.v, b.v); }
LOCKSTEP_LANES Real operator*(Real a, Real b) { return hn::Mul(a.v, b.v); }
LOCKSTEP_LANES Real operator/(Real a, Real b) { return hn::Div(a.v, b.v); }
LOCKSTEP_LANES Real operator-(Real a) { return hn::Neg(a.v); }
LOCKSTEP_LANES FloatMask operator<(Real a, Real b) { return hn::Lt(a.v, b.v); }
LOCKSTEP_LANES Real select(FloatMask mask, Real a, Real b) {
  return hn::IfThenElse(mask, a.v, b.v);
}
LOCKSTEP_LANES Real larger(Real a, Real b) { return select(a < b, b, a); }
LOCKSTEP_LANES Real abs(Real a) { return hn::Abs(a.v); }
LOCKSTEP_LANES Real sqrt(Real a) { return hn::Sqrt(a.v); }
LOCKSTEP_LANES Real exp(Real a) { return hn::Exp(kFloats, select(a < -104.0F, -104.0F, a).v); }
LOCKSTEP_LANES Real log1p(Real a) { return hn::Log1p(kFloats, a.v); }
LOCKSTEP_LANES Real tanh(Real a) { return hn::Tanh(kFloats, a.v); }

LOCKSTEP_LANES Word operator^(Word a, Word b) { return hn::Xor(a.v, b.v); }
LOCKSTEP_LANES Word operator&(Word a, Word b) { return hn::And(a.v, b.v); }
LOCKSTEP_LANES Word operator*(Word a, Word b) { return hn::Mul(a.v, b.v); }
LOCKSTEP_LANES Word operator>>(Word a, int bits) { return hn::ShiftRightSame(a.v, bits); }
LOCKSTEP_LANES Real to_real(Word a) {
  return hn::ConvertTo(kFloats, hn::BitCast(hn::RebindToSigned<FloatTag>(), a.v));
}

constexpr hn::RebindToSigned<FloatTag> kInts;
constexpr hn::Rebind<std::uint16_t, FloatTag> kShorts;

// Without the F16C instructions, Highway 1.0 truncates and mistreats infinities.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
constexpr hn::Rebind<hwy::float16_t, FloatTag> kHalves;

HWY_INLINE void store_fp16(Real value, std::uint16_t* halves) {
  hn::StoreU(hn::BitCast(kShorts, hn::DemoteTo(kHalves, value.v)), kShorts, halves);
}
HWY_INLINE Real load_fp16(const std::uint16_t* halves) {
  return hn::PromoteTo(kFloats, hn::BitCast(kHalves, hn::LoadU(kShorts, halves)));
}
#else
HWY_INLINE void store_fp16(Real value, std::uint16_t* halves) {
  std::array<float, kLanes> lanes;
  hn::StoreU(value.v, kFloats, lanes.data());
  for (Index i = 0; i < kLanes; ++i) halves[i] = to_fp16(lanes[i]);
}
HWY_INLINE Real load_fp16(const std::uint16_t* halves) {
  std::array<float, kLanes> lanes;
  for (Index i = 0; i < kLanes; ++i) lanes[i] = from_fp16(halves[i]);
  return hn::LoadU(kFloats, lanes.data());
}
#endif

// to_bf16 in vectors: Highway 1.0's own conversion truncates.
HWY_INLINE void store_bf16(Real value, std::uint16_t* halves) {
  const auto bits = hn::BitCast(kWords, value.v);
  const auto high = hn::ShiftRight<16>(bits);
  const auto nudge = hn::Add(hn::And(high, Word(1U).v), Word(0x7fffU).v);
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(value.v)), hn::Or(high, Word(0x40U).v),
                     hn::ShiftRight<16>(hn::Add(bits, nudge)));
  hn::StoreU(hn::DemoteTo(kShorts, hn::BitCast(kInts, rounded)), kShorts, halves);
}
HWY_INLINE Real load_bf16(const std::uint16_t* halves) {
  const auto bits = hn::PromoteTo(kWords, hn::LoadU(kShorts, halves));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
}

// The type is the same throughout a loop, so these branches cost next to nothing, and each kernel
// is compiled once for all types.
HWY_INLINE Real load_as(DType type, const void* array, Index offset) {
  if (type == DType::kFp32) return hn::LoadU(kFloats, static_cast<const float*>(array) + offset);
  const std::uint16_t* halves = static_cast<const std::uint16_t*>(array) + offset;
  return HWY_LIKELY(type == DType::kBf16) ? load_bf16(halves) : load_fp16(halves);
}
HWY_INLINE void store_as(DType type, void* array, Index offset, Real value) {
  if (type == DType::kFp32)
    return hn::StoreU(value.v, kFloats, static_cast<float*>(array) + offset);
  std::uint16_t* halves = static_cast<std::uint16_t*>(array) + offset;
  HWY_LIKELY(type == DType::kBf16) ? store_bf16(value, halves) : store_fp16(value, halves);
}

// A whole vector at an offset.
struct Whole {
  HWY_INLINE Real load(const float* base) const { return hn::LoadU(kFloats, base + offset); }
  HWY_INLINE void store(float* base, Real value) const {
    hn::StoreU(value.v, kFloats, base + offset);
  }
  template <class Byte>
  HWY_INLINE Real load(const BasicTensor<Byte>& tensor, Index row) const {
    return load_as(tensor.type, tensor.data, row * tensor.stride + offset);
  }
  HWY_INLINE void store(const Tensor& tensor, Index row, Real value) const {
    store_as(tensor.type, tensor.data, row * tensor.stride + offset, value);
  }
  HWY_INLINE Whole shifted(Index by) const { return {offset + by}; }
  HWY_INLINE Word indices() const { return hn::Iota(kWords, static_cast<std::uint32_t>(offset)); }
  HWY_INLINE Real past(Index place) const {
    return Real(hn::Iota(kFloats, 0)) + static_cast<float>(offset - place);
  }
  static HWY_INLINE Real inside(Real value, Real /*outside*/ = {}) { return value; }
  Index offset;
};

// The end of an array. It goes through the same vector code, so a value's bits do not depend on
// where an array is cut.
struct Tail {
  HWY_INLINE Real load(const float* base) const {
    std::array<float, kLanes> lanes{};
    std::memcpy(lanes.data(), base + offset, count * sizeof(float));
    return hn::LoadU(kFloats, lanes.data());
  }
  HWY_INLINE void store(float* base, Real value) const {
    std::array<float, kLanes> lanes;
    hn::StoreU(value.v, kFloats, lanes.data());
    std::memcpy(base + offset, lanes.data(), count * sizeof(float));
  }
  template <class Byte>
  HWY_INLINE Real load(const BasicTensor<Byte>& tensor, Index row) const {
    alignas(float) std::array<std::byte, kLanes * sizeof(float)> lanes{};
    std::memcpy(lanes.data(), tensor.address(row, offset), count * element_bytes(tensor.type));
    return load_as(tensor.type, lanes.data(), 0);
  }
  HWY_INLINE void store(const Tensor& tensor, Index row, Real value) const {
    alignas(float) std::array<std::byte, kLanes * sizeof(float)> lanes;
    store_as(tensor.type, lanes.data(), 0, value);
    std::memcpy(tensor.address(row, offset), lanes.data(), count * element_bytes(tensor.type));
  }
  HWY_INLINE Tail shifted(Index by) const { return {offset + by, count}; }
  HWY_INLINE Word indices() const { return Whole{offset}.indices(); }
  HWY_INLINE Real past(Index place) const { return Whole{offset}.past(place); }
  HWY_INLINE Real inside(Real value, Real outside = {}) const {
    return select(hn::FirstN(kFloats, count), value, outside);
  }
  Index offset;
  Index count;
};

template <class Body>
HWY_INLINE void for_lanes(Range range, const Body& body) {
  Index i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) body(Whole{i});
  if (i < range.end) body(Tail{i, range.end - i});
}

// One thread serves a whole row.
struct Team {
  template <class Body>
  HWY_INLINE void each(const Body& body) const {
    for_lanes({0, columns}, body);
  }
  template <class Body>
  HWY_INLINE float sum(const Body& body) const {
    Real sums;
    each([&](auto at) HWY_ATTR { sums = sums + at.inside(body(at)); });
    return hn::GetLane(hn::SumOfLanes(kFloats, sums.v));
  }
  template <class Body>
  HWY_INLINE float largest(const Body& body) const {
    Real best = kLowest;
    each([&](auto at) HWY_ATTR { best = larger(best, at.inside(body(at), kLowest)); });
    return hn::GetLane(hn::MaxOfLanes(kFloats, best.v));
  }
  static HWY_INLINE float read(const ConstTensor& tensor, Index row, Index column) {
    return tensor.read(row, column);
  }
  static constexpr bool leads() { return true; }
  Index columns;
};

// A sum that keeps 64 running totals on every target, so that all targets get the same bits.
class WideSum {
 public:
  static constexpr Index kWidth = 64;

  HWY_INLINE WideSum() {}  // NOLINT(modernize-use-equals-default): that would lose the target.

  // Adds the values at `offset`, which is below kWidth.
  HWY_INLINE void add(Index offset, Real value) {
    totals_[offset / kLanes] = totals_[offset / kLanes] + value;
  }

  HWY_INLINE float total() const {
    std::array<float, kWidth> totals;
    for (Index i = 0; i < kWidth; i += kLanes) Whole{i}.store(totals.data(), totals_[i / kLanes]);
#pragma GCC unroll 6
    for (Index half = kWidth / 2; half > 0; half /= 2) {
      for (Index i = 0; i < half; ++i) totals[i] += totals[i + half];
    }
    return totals[0];
  }

 private:
  Real totals_[kWidth / kLanes];  // as above, for std::array's members.
};

}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
