// The types that ops/math/ is written in. A thread holds four neighbouring values, and reads or
// writes them in one access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ops/cuda/launch.cuh"

namespace lockstep::ops::cuda {

constexpr int kLanes = 4;

template <class T>
struct Four {
  Four() = default;
  LOCKSTEP_LANES Four(T all) : v{all, all, all, all} {}
  LOCKSTEP_LANES Four(T a, T b, T c, T d) : v{a, b, c, d} {}
  T v[kLanes];
};

using Real = Four<float>;
using Word = Four<std::uint32_t>;
using Mask = Four<bool>;

template <class Each>
LOCKSTEP_LANES auto four(const Each& each) {
  return Four<decltype(each(0))>(each(0), each(1), each(2), each(3));
}

#define LOCKSTEP_EACH(expression)                   \
  {                                                 \
    return four([&](int i) { return expression; }); \
  }
LOCKSTEP_LANES Real operator+(Real a, Real b) LOCKSTEP_EACH(a.v[i] + b.v[i]);
LOCKSTEP_LANES Real operator-(Real a, Real b) LOCKSTEP_EACH(a.v[i] - b.v[i]);
LOCKSTEP_LANES Real operator*(Real a, Real b) LOCKSTEP_EACH(a.v[i] * b.v[i]);
LOCKSTEP_LANES Real operator/(Real a, Real b) LOCKSTEP_EACH(a.v[i] / b.v[i]);
LOCKSTEP_LANES Real operator-(Real a) LOCKSTEP_EACH(-a.v[i]);
LOCKSTEP_LANES Mask operator<(Real a, Real b) LOCKSTEP_EACH(a.v[i] < b.v[i]);
LOCKSTEP_LANES Real select(Mask mask, Real a, Real b) LOCKSTEP_EACH(mask.v[i] ? a.v[i] : b.v[i]);
LOCKSTEP_LANES Real larger(Real a, Real b) LOCKSTEP_EACH(a.v[i] < b.v[i] ? b.v[i] : a.v[i]);
LOCKSTEP_LANES Real abs(Real a) LOCKSTEP_EACH(fabsf(a.v[i]));
LOCKSTEP_LANES Real sqrt(Real a) LOCKSTEP_EACH(sqrtf(a.v[i]));
LOCKSTEP_LANES Real exp(Real a) LOCKSTEP_EACH(expf(a.v[i]));
LOCKSTEP_LANES Real log1p(Real a) LOCKSTEP_EACH(log1pf(a.v[i]));
LOCKSTEP_LANES Real tanh(Real a) LOCKSTEP_EACH(tanhf(a.v[i]));
LOCKSTEP_LANES Word operator^(Word a, Word b) LOCKSTEP_EACH(a.v[i] ^ b.v[i]);
LOCKSTEP_LANES Word operator&(Word a, Word b) LOCKSTEP_EACH(a.v[i] & b.v[i]);
LOCKSTEP_LANES Word operator*(Word a, Word b) LOCKSTEP_EACH(a.v[i] * b.v[i]);
LOCKSTEP_LANES Word operator>>(Word a, int bits) LOCKSTEP_EACH(a.v[i] >> bits);
LOCKSTEP_LANES Real to_real(Word a) LOCKSTEP_EACH(static_cast<float>(a.v[i]));
// The values of the lane whose number differs from this one's in the bits of `distance`.
LOCKSTEP_LANES Real swap_lanes(Real a, int distance)
    LOCKSTEP_EACH(__shfl_xor_sync(kAllLanes, a.v[i], distance));
#undef LOCKSTEP_EACH

LOCKSTEP_LANES float sum_of_lanes(Real a) { return (a.v[0] + a.v[2]) + (a.v[1] + a.v[3]); }

// Four values in 16 bits each.
LOCKSTEP_LANES uint2 in_pairs(Word bits) {
  return {bits.v[0] | (bits.v[1] << 16), bits.v[2] | (bits.v[3] << 16)};
}

LOCKSTEP_LANES uint2 narrow(DType type, Real values) {
  const Word bits = four([&](int i) -> std::uint32_t {
    return type == DType::kBf16 ? __bfloat16_as_ushort(__float2bfloat16_rn(values.v[i]))
                                : __half_as_ushort(__float2half_rn(values.v[i]));
  });
  return in_pairs(bits);
}

LOCKSTEP_LANES std::uint16_t half_in(uint2 pairs, int i) {
  return static_cast<std::uint16_t>((i < 2 ? pairs.x : pairs.y) >> (i % 2 * 16));
}

LOCKSTEP_LANES Real widen(DType type, uint2 pairs) {
  return four([&](int i) {
    return type == DType::kBf16 ? from_bf16(half_in(pairs, i))
                                : __half2float(__ushort_as_half(half_in(pairs, i)));
  });
}

// Four places from `offset` on, of which those below `end` exist. The others read as zero.
struct Quad {
  LOCKSTEP_LANES Real load(const float* base) const {
    if (is_whole(base)) {
      const float4 values = *reinterpret_cast<const float4*>(base + offset);
      return {values.x, values.y, values.z, values.w};
    }
    return four([&](int i) { return offset + i < end ? base[offset + i] : 0.0F; });
  }

  LOCKSTEP_LANES void store(float* base, Real value) const {
    if (is_whole(base)) {
      *reinterpret_cast<float4*>(base + offset) = {value.v[0], value.v[1], value.v[2], value.v[3]};
      return;
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (offset + i < end) base[offset + i] = value.v[i];
    }
  }

  // The type is the same for all threads, so these branches never part a warp.
  template <class Byte>
  LOCKSTEP_LANES Real load(const BasicTensor<Byte>& tensor, Index row) const {
    if (!tensor.is_16_bit()) return load(tensor.template get<float>(row));
    const auto* base = reinterpret_cast<const std::uint16_t*>(tensor.address(row, 0));
    if (is_whole(base)) return widen(tensor.type, *reinterpret_cast<const uint2*>(base + offset));
    const Word bits =
        four([&](int i) -> std::uint32_t { return offset + i < end ? base[offset + i] : 0; });
    return widen(tensor.type, in_pairs(bits));
  }

  LOCKSTEP_LANES void store(const Tensor& tensor, Index row, Real value) const {
    if (!tensor.is_16_bit()) return store(tensor.get<float>(row), value);
    auto* base = reinterpret_cast<std::uint16_t*>(tensor.address(row, 0));
    const uint2 pairs = narrow(tensor.type, value);
    if (is_whole(base)) return void(*reinterpret_cast<uint2*>(base + offset) = pairs);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (offset + i < end) base[offset + i] = half_in(pairs, i);
    }
  }

  LOCKSTEP_LANES Quad shifted(Index by) const { return {offset + by, end + by}; }

  LOCKSTEP_LANES Word indices() const {
    return four([&](int i) { return static_cast<std::uint32_t>(offset + i); });
  }

  LOCKSTEP_LANES Real past(Index place) const {
    return Real(0, 1, 2, 3) + static_cast<float>(offset - place);
  }

  LOCKSTEP_LANES Real inside(Real value, float outside = 0) const {
    return four([&](int i) { return offset + i < end ? value.v[i] : outside; });
  }

  template <class T>
  LOCKSTEP_LANES bool is_whole(const T* base) const {
    return offset + kLanes <= end &&
           reinterpret_cast<std::uintptr_t>(base + offset) % (kLanes * sizeof(T)) == 0;
  }

  Index offset;
  Index end;
};

constexpr Index quads_in(Index values) { return ceil_div(values, kLanes); }

// Spreads an array over the whole grid.
template <class Body>
LOCKSTEP_LANES void for_each_quad(Index length, const Body& body) {
  for_each_item(quads_in(length), [&](Index quad) { body(Quad{quad * kLanes, length}); });
}

// The warp or the block that serves a row. A thread always gets the same places.
template <int kTeam>
struct Team {
  template <class Body>
  LOCKSTEP_LANES void each(const Body& body) const {
    for (Index offset = threadIdx.x % kTeam * kLanes; offset < columns; offset += kTeam * kLanes) {
      body(Quad{offset, columns});
    }
  }
  template <class Body>
  LOCKSTEP_LANES float sum(const Body& body) const {
    Real sums = 0.0F;
    each([&](Quad at) { sums = sums + at.inside(body(at)); });
    return total(sums);
  }
  LOCKSTEP_LANES float total(Real own) const { return sum_over<kTeam>(sum_of_lanes(own)); }
  template <class Body>
  LOCKSTEP_LANES float largest(const Body& body) const {
    Real best = kLowest;
    each([&](Quad at) { best = larger(best, at.inside(body(at), kLowest)); });
    return largest_over<kTeam>(fmaxf(fmaxf(best.v[0], best.v[1]), fmaxf(best.v[2], best.v[3])));
  }
  // Only the thread that serves the place touches it, since that thread may overwrite it later.
  LOCKSTEP_LANES float read(const ConstTensor& tensor, Index row, Index column) const {
    const bool serves = column / kLanes % kTeam == threadIdx.x % kTeam;
    return sum_over<kTeam>(serves ? tensor.read(row, column) : 0.0F);
  }
  LOCKSTEP_LANES bool leads() const { return threadIdx.x % kTeam == 0; }

  Index columns;
};

}  // namespace lockstep::ops::cuda
