// The vector types that ops/math/ is written in. Highway includes this once for each target.
// These operators never fuse a multiply with an add (the build has -ffp-contract=off), so updates
// and codecs give the same bits on every target, and replicas on unlike nodes stay equal.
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
// Both return `a` if either is a NaN, which is what x86 does in one instruction.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
LOCKSTEP_LANES Real larger(Real a, Real b) { return hn::Max(b.v, a.v); }
LOCKSTEP_LANES Real smaller(Real a, Real b) { return hn::Min(b.v, a.v); }
#else
LOCKSTEP_LANES Real larger(Real a, Real b) { return select(a < b, b, a); }
LOCKSTEP_LANES Real smaller(Real a, Real b) { return select(b < a, b, a); }
#endif
LOCKSTEP_LANES Real abs(Real a) { return hn::Abs(a.v); }
LOCKSTEP_LANES Real sqrt(Real a) { return hn::Sqrt(a.v); }
LOCKSTEP_LANES Real log1p(Real a) { return hn::Log1p(kFloats, a.v); }
LOCKSTEP_LANES Real tanh(Real a) { return hn::Tanh(kFloats, a.v); }

// The relative error is below 3e-7 from -87 to 88, and a NaN stays one. Below that range it gives
// 0, and above it a huge number or infinity. Highway's exp is half as fast, to handle denormals.
LOCKSTEP_LANES Real exp(Real a) {
  const auto multiply_add = [](Real x, Real y, Real z)
                                HWY_ATTR -> Real { return hn::MulAdd(x.v, y.v, z.v); };
  const Real x = smaller(larger(a, -88.0F), 88.5F);
  // x = n log(2) + r. The addition rounds n, and leaves the exponent field of 2^n in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Real biased = multiply_add(x, 1.44269504F, kRounder);
  const Real n = biased - kRounder;
  const Real r = multiply_add(n, 2.12194440e-4F, multiply_add(n, -0.693359375F, x));
  // A minimax fit of exp(r).
  Real series = 0.00829031317F;
  for (const float next : {0.0418979384F, 0.166676363F, 0.499991495F, 0.999999707F, 1.0F})
    series = multiply_add(series, r, next);
  return series * Real(hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, biased.v))));
}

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

// store_bf16 in one instruction, where the CPU has it; Highway 1.0 lacks it. The instruction
// flushes denormals, which suits arithmetic results but not the codecs.
HWY_INLINE void store_bf16_result(Real value, std::uint16_t* halves) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (HWY_LIKELY(__builtin_cpu_supports("avx512bf16"))) {
    hn::Vec<decltype(kShorts)> narrow;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(narrow.raw) : "v"(value.v.raw));
    return hn::StoreU(narrow, kShorts, halves);
  }
#endif
  store_bf16(value, halves);
}

HWY_INLINE Real load_bf16(const std::uint16_t* halves) {
  const auto bits = hn::PromoteTo(kWords, hn::LoadU(kShorts, halves));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
}

// Kernels branch on the element type at run time. A template for each mix of types would multiply
// the build time, and gain nothing in memory-bound code.
HWY_INLINE Real load_halves(DType type, const std::uint16_t* halves) {
  return HWY_LIKELY(type == DType::kBf16) ? load_bf16(halves) : load_fp16(halves);
}
HWY_INLINE void store_halves(DType type, Real value, std::uint16_t* halves) {
  HWY_LIKELY(type == DType::kBf16) ? store_bf16_result(value, halves) : store_fp16(value, halves);
}

// These touch only the first `count` values. AVX-512's masks do that without a copy.
template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> load_first(Tag tag, const T* values, Index count) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, values);
#else
  std::array<T, kLanes> lanes{};
  std::memcpy(lanes.data(), values, count * sizeof(T));
  return hn::LoadU(tag, lanes.data());
#endif
}
template <class Tag, class T>
HWY_INLINE void store_first(hn::Vec<Tag> vector, Tag tag, T* values, Index count) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  hn::BlendedStore(vector, hn::FirstN(tag, count), tag, values);
#else
  std::array<T, kLanes> lanes;
  hn::StoreU(vector, tag, lanes.data());
  std::memcpy(values, lanes.data(), count * sizeof(T));
#endif
}

// The `at` of ops/math/README.md for a full vector.
struct Whole {
  HWY_INLINE Real load(const float* base) const { return hn::LoadU(kFloats, base + offset); }
  HWY_INLINE void store(float* base, Real value) const {
    hn::StoreU(value.v, kFloats, base + offset);
  }
  template <class Byte>
  HWY_INLINE Real load(const BasicTensor<Byte>& tensor, Index row) const {
    const Index index = row * tensor.stride + offset;
    if (!tensor.is_16_bit())
      return hn::LoadU(kFloats, reinterpret_cast<const float*>(tensor.data) + index);
    return load_halves(tensor.type, reinterpret_cast<const std::uint16_t*>(tensor.data) + index);
  }
  HWY_INLINE void store(const Tensor& tensor, Index row, Real value) const {
    const Index index = row * tensor.stride + offset;
    if (!tensor.is_16_bit())
      return hn::StoreU(value.v, kFloats, reinterpret_cast<float*>(tensor.data) + index);
    store_halves(tensor.type, value, reinterpret_cast<std::uint16_t*>(tensor.data) + index);
  }
  HWY_INLINE Whole shifted(Index by) const { return {offset + by}; }
  HWY_INLINE Word indices() const { return hn::Iota(kWords, static_cast<std::uint32_t>(offset)); }
  HWY_INLINE Real past(Index index) const {
    return Real(hn::Iota(kFloats, 0)) + static_cast<float>(offset - index);
  }
  static HWY_INLINE Real inside(Real value, Real /*outside*/ = {}) { return value; }
  Index offset;
};

// The `at` for the partial vector at the end of an array. It runs the same vector code, so a
// value's bits do not depend on where an array is cut.
struct Tail {
  HWY_INLINE Real load(const float* base) const {
    return load_first(kFloats, base + offset, count);
  }
  HWY_INLINE void store(float* base, Real value) const {
    store_first(value.v, kFloats, base + offset, count);
  }
  template <class Byte>
  HWY_INLINE Real load(const BasicTensor<Byte>& tensor, Index row) const {
    if (!tensor.is_16_bit()) return load(tensor.template get<float>(row));
    std::array<std::uint16_t, kLanes> halves;
    hn::StoreU(
        load_first(kShorts, reinterpret_cast<const std::uint16_t*>(tensor.address(row, offset)),
                   count),
        kShorts, halves.data());
    return load_halves(tensor.type, halves.data());
  }
  HWY_INLINE void store(const Tensor& tensor, Index row, Real value) const {
    if (!tensor.is_16_bit()) return store(tensor.get<float>(row), value);
    std::array<std::uint16_t, kLanes> halves;
    store_halves(tensor.type, value, halves.data());
    store_first(hn::LoadU(kShorts, halves.data()), kShorts,
                reinterpret_cast<std::uint16_t*>(tensor.address(row, offset)), count);
  }
  HWY_INLINE Tail shifted(Index by) const { return {offset + by, count}; }
  HWY_INLINE Word indices() const { return Whole{offset}.indices(); }
  HWY_INLINE Real past(Index index) const { return Whole{offset}.past(index); }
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

// The `team` of ops/math/README.md. On a CPU, one thread handles a whole row.
struct Team {
  template <class Body>
  HWY_INLINE void each(const Body& body) const {
    for_lanes({0, columns}, body);
  }
  template <class Body>
  HWY_INLINE float sum(const Body& body) const {
    Real sums;
    each([&](auto at) HWY_ATTR { sums = sums + at.inside(body(at)); });
    return total(sums);
  }
  static HWY_INLINE float total(Real own) { return hn::GetLane(hn::SumOfLanes(kFloats, own.v)); }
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
  Real totals_[kWidth / kLanes];  // std::array's members lack the target attribute.
};

}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
