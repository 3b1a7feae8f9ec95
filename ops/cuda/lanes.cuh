// The types that ops/math/ is written in: the values that one thread holds.
#pragma once

#include <utility>

#include "ops/cuda/launch.cuh"

namespace lockstep::ops::cuda {

// The numbers of fp32 and of 16-bit values in one access of 16 bytes.
constexpr int kFloatLanes = 4;
constexpr int kHalfLanes = 8;

template <class T, int kCount>
struct Lanes;

template <class Each, int... kNumbers>
LOCKSTEP_LANES auto lanes_of(const Each& each, std::integer_sequence<int, kNumbers...> /*all*/) {
  return Lanes<decltype(each(0)), sizeof...(kNumbers)>(std::in_place, each(kNumbers)...);
}

// Returns the lanes {each(0), each(1), ...}.
template <int kCount, class Each>
LOCKSTEP_LANES auto lanes(const Each& each) {
  return lanes_of(each, std::make_integer_sequence<int, kCount>());
}

#define LOCKSTEP_EACH(expression)                            \
  {                                                          \
    return lanes<kCount>([&](int i) { return expression; }); \
  }

// The operators are friends and not templates, so that a scalar converts on either side.
template <class T, int kCount>
struct Lanes {
  using Mask = Lanes<bool, kCount>;

  Lanes() = default;
  template <class... Values>
  LOCKSTEP_LANES Lanes(std::in_place_t /*tag*/, Values... values) : v{values...} {}
  LOCKSTEP_LANES Lanes(T all) : Lanes(all, std::make_integer_sequence<int, kCount>()) {}
  template <int... kNumbers>
  LOCKSTEP_LANES Lanes(T all, std::integer_sequence<int, kNumbers...> /*lanes*/)
      : v{(static_cast<void>(kNumbers), all)...} {}

  friend LOCKSTEP_LANES Lanes operator+(Lanes a, Lanes b) LOCKSTEP_EACH(a.v[i] + b.v[i]);
  friend LOCKSTEP_LANES Lanes operator-(Lanes a, Lanes b) LOCKSTEP_EACH(a.v[i] - b.v[i]);
  friend LOCKSTEP_LANES Lanes operator*(Lanes a, Lanes b) LOCKSTEP_EACH(a.v[i] * b.v[i]);
  friend LOCKSTEP_LANES Lanes operator/(Lanes a, Lanes b) LOCKSTEP_EACH(a.v[i] / b.v[i]);
  friend LOCKSTEP_LANES Lanes operator-(Lanes a) LOCKSTEP_EACH(-a.v[i]);
  friend LOCKSTEP_LANES Lanes operator^(Lanes a, Lanes b) LOCKSTEP_EACH(a.v[i] ^ b.v[i]);
  friend LOCKSTEP_LANES Lanes operator&(Lanes a, Lanes b) LOCKSTEP_EACH(a.v[i] & b.v[i]);
  friend LOCKSTEP_LANES Lanes operator>>(Lanes a, int bits) LOCKSTEP_EACH(a.v[i] >> bits);
  friend LOCKSTEP_LANES Mask operator<(Lanes a, Lanes b) LOCKSTEP_EACH(a.v[i] < b.v[i]);
  friend LOCKSTEP_LANES Lanes larger(Lanes a, Lanes b)
      LOCKSTEP_EACH(a.v[i] < b.v[i] ? b.v[i] : a.v[i]);

  T v[kCount];
};

template <int kCount>
using Reals = Lanes<float, kCount>;
template <int kCount>
using Words = Lanes<std::uint32_t, kCount>;

#define LOCKSTEP_OF_LANES \
  template <int kCount>   \
  LOCKSTEP_LANES Reals<kCount>
LOCKSTEP_OF_LANES abs(Reals<kCount> a) LOCKSTEP_EACH(fabsf(a.v[i]));
LOCKSTEP_OF_LANES sqrt(Reals<kCount> a) LOCKSTEP_EACH(sqrtf(a.v[i]));
LOCKSTEP_OF_LANES exp(Reals<kCount> a) LOCKSTEP_EACH(expf(a.v[i]));
LOCKSTEP_OF_LANES log1p(Reals<kCount> a) LOCKSTEP_EACH(log1pf(a.v[i]));
LOCKSTEP_OF_LANES tanh(Reals<kCount> a) LOCKSTEP_EACH(tanhf(a.v[i]));
// An exact division branches to a subroutine in each lane, which costs time and registers.
LOCKSTEP_OF_LANES quotient(Reals<kCount> a, Reals<kCount> b)
    LOCKSTEP_EACH(__fdividef(a.v[i], b.v[i]));
LOCKSTEP_OF_LANES to_real(Words<kCount> a) LOCKSTEP_EACH(static_cast<float>(a.v[i]));
LOCKSTEP_OF_LANES select(Lanes<bool, kCount> mask, std::type_identity_t<Reals<kCount>> a,
                         std::type_identity_t<Reals<kCount>> b)
    LOCKSTEP_EACH(mask.v[i] ? a.v[i] : b.v[i]);
// The values of the thread whose number differs from this one's in the bits of `distance`.
LOCKSTEP_OF_LANES swap_lanes(Reals<kCount> a, int distance)
    LOCKSTEP_EACH(__shfl_xor_sync(kAllLanes, a.v[i], distance));
#undef LOCKSTEP_OF_LANES
#undef LOCKSTEP_EACH

// Combines the lower half with the upper one, until one value is left.
template <int kCount, class Combiner>
LOCKSTEP_LANES float fold(Reals<kCount> a, const Combiner& combine) {
  constexpr int kHalf = kCount / 2;
  if constexpr (kHalf == 1) {
    return combine(a.v[0], a.v[1]);
  } else {
    return fold(lanes<kHalf>([&](int i) { return combine(a.v[i], a.v[i + kHalf]); }), combine);
  }
}

template <int kCount>
LOCKSTEP_LANES float sum_of_lanes(Reals<kCount> a) {
  return fold(a, [](float low, float high) { return low + high; });
}

template <int kCount>
LOCKSTEP_LANES float largest_of_lanes(Reals<kCount> a) {
  return fold(a, [](float low, float high) { return fmaxf(low, high); });
}

}  // namespace lockstep::ops::cuda
