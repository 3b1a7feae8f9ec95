// One block of the vote. Highway includes this once for each target.
#if defined(LOCKSTEP_CPU_VOTE_CODEC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_VOTE_CODEC_INL_H
#undef LOCKSTEP_CPU_VOTE_CODEC_INL_H
#else
#define LOCKSTEP_CPU_VOTE_CODEC_INL_H
#endif

#include "ops/cpu/rotated_codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {

HWY_INLINE void encode_vote(const float* values, Key key, Index block, std::byte* wire) {
  const Plane coins(key, block, 0);
  Plane signs;
  bool abstains = true;
  for (Index i = 0; i < kBlock; i += kLanes) {
    const Real value = Whole{i}.load(values);
    const FloatMask zero = hn::Eq(value.v, hn::Zero(kFloats));
    signs.put(i, hn::Or(value < 0.0F, hn::And(zero, coins.get(i))));
    abstains &= hn::AllTrue(kFloats, zero);
  }
  const float weight = abstains ? 0 : 1;
  std::memcpy(wire, &weight, sizeof(weight));
  signs.write(wire + sizeof(weight));
}

// Calls sink(at, value) with the positive votes minus the negative ones, over all terms. The
// counters are bit-sliced: 64 at a time, with one word for each binary digit.
template <class Sink>
HWY_INLINE void count_votes(const DecodeSum& op, Index block, const Sink& sink) {
  constexpr int kDigits = std::bit_width(unsigned{kMaxTerms});
  constexpr int kLongWords = kBlock / 64;
  std::uint64_t against[kDigits][kLongWords] = {};
  unsigned voters = 0;
  for (int term = 0; term < op.term_count; ++term) {
    const std::byte* wire = op.terms[term].wire + block * block_bytes(Codec::kVote);
    float weight = 0;
    std::memcpy(&weight, wire, sizeof(weight));
    if (weight == 0) continue;
    ++voters;
    std::uint64_t carries[kLongWords];
    std::memcpy(carries, wire + sizeof(weight), sizeof(carries));
    for (auto& digit : against) {
      for (int word = 0; word < kLongWords; ++word) {
        digit[word] ^= carries[word];
        carries[word] &= ~digit[word];
      }
    }
  }
  Plane digits[kDigits];
  const int used = static_cast<int>(std::bit_width(voters));
  for (int i = 0; i < used; ++i) digits[i] = Plane(reinterpret_cast<const std::byte*>(against[i]));
  for (Index offset = 0; offset < kBlock; offset += kLanes) {
    Real margin = static_cast<float>(voters);
    for (int i = 0; i < used; ++i) {
      margin = margin - select(digits[i].get(offset), static_cast<float>(2 << i), 0.0F);
    }
    sink(Whole{offset}, margin);
  }
}

}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
