// One block of the fp16 and bf16 codecs. Highway includes this once for each target.
#if defined(LOCKSTEP_CPU_HALF_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_HALF_CODECS_INL_H
#undef LOCKSTEP_CPU_HALF_CODECS_INL_H
#else
#define LOCKSTEP_CPU_HALF_CODECS_INL_H
#endif

#include "ops/codec_ops.h"
#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {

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
  Whole{0}.store(lanes.data(), value);
  for (Index i = 0; i < kLanes; ++i) halves[i] = to_fp16(lanes[i]);
}
HWY_INLINE Real load_fp16(const std::uint16_t* halves) {
  std::array<float, kLanes> lanes;
  for (Index i = 0; i < kLanes; ++i) lanes[i] = from_fp16(halves[i]);
  return Whole{0}.load(lanes.data());
}
#endif

HWY_INLINE void encode_halves(const float* values, float scale, std::byte* wire) {
  auto* halves = reinterpret_cast<std::uint16_t*>(wire);
  for (Index i = 0; i < kBlock; i += kLanes) store_fp16(Whole{i}.load(values) * scale, halves + i);
}

HWY_INLINE void encode_fp16(const float* values, std::byte* wire) {
  auto largest = hn::Zero(kInts);
  for (Index i = 0; i < kBlock; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kInts, abs(Whole{i}.load(values)).v));
  }
  const Fp16Scale scale = fp16_scale(hn::GetLane(hn::MaxOfLanes(kInts, largest)));
  const std::array<float, 4> header{scale.decode};
  std::memcpy(wire, header.data(), kFp16Header);
  encode_halves(values, scale.encode, wire + kFp16Header);
}

// Decoders hand each vector of the block to sink(at, value).
template <class Sink>
HWY_INLINE void decode_halves(const std::byte* wire, float scale, const Sink& sink) {
  const auto* halves = reinterpret_cast<const std::uint16_t*>(wire);
  for (Index i = 0; i < kBlock; i += kLanes) sink(Whole{i}, load_fp16(halves + i) * scale);
}

template <class Sink>
HWY_INLINE void decode_fp16(const std::byte* wire, const Sink& sink) {
  float scale = 0;
  std::memcpy(&scale, wire, sizeof(scale));
  decode_halves(wire + kFp16Header, scale, sink);
}

// to_bf16 in vectors: Highway 1.0's own conversion truncates.
HWY_INLINE void encode_bf16(const float* values, std::byte* wire) {
  for (Index i = 0; i < kBlock; i += kLanes) {
    const FloatVector value = Whole{i}.load(values).v;
    const auto bits = hn::BitCast(kWords, value);
    const auto high = hn::ShiftRight<16>(bits);
    const auto nudge = hn::Add(hn::And(high, Word(1U).v), Word(0x7fffU).v);
    const auto rounded =
        hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(value)), hn::Or(high, Word(0x40U).v),
                       hn::ShiftRight<16>(hn::Add(bits, nudge)));
    hn::StoreU(hn::DemoteTo(kShorts, hn::BitCast(kInts, rounded)), kShorts,
               reinterpret_cast<std::uint16_t*>(wire) + i);
  }
}

template <class Sink>
HWY_INLINE void decode_bf16(const std::byte* wire, const Sink& sink) {
  for (Index i = 0; i < kBlock; i += kLanes) {
    const auto halves = hn::LoadU(kShorts, reinterpret_cast<const std::uint16_t*>(wire) + i);
    sink(Whole{i}, hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, halves))));
  }
}

}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
