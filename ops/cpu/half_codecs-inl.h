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

HWY_INLINE void encode_bf16(const float* values, std::byte* wire) {
  auto* halves = reinterpret_cast<std::uint16_t*>(wire);
  for (Index i = 0; i < kBlock; i += kLanes) store_bf16(Whole{i}.load(values), halves + i);
}

template <class Sink>
HWY_INLINE void decode_bf16(const std::byte* wire, const Sink& sink) {
  const auto* halves = reinterpret_cast<const std::uint16_t*>(wire);
  for (Index i = 0; i < kBlock; i += kLanes) sink(Whole{i}, load_bf16(halves + i));
}

}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
