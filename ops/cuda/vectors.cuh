// The `at` of ops/math/ for aligned rows. Its loads take no branch, and come before the arithmetic
// on any of them, so that they are in flight together.
#pragma once

#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {

// kParts vectors of kWidth values, `step` apart, so that a warp's access to each is coalesced. The
// first must lie before `end`. A later one that does not is read from the first's place, and is
// never written.
template <int kWidth, int kParts>
struct Vectors {
  static constexpr int kCount = kWidth * kParts;
  using Values = Reals<kCount>;

  LOCKSTEP_LANES Values load(const float* base) const {
    const auto parts = fetch<Packed<float, kWidth>>(base);
    return lanes<kCount>([&](int i) { return parts.v[i / kWidth].values.v[i % kWidth]; });
  }

  LOCKSTEP_LANES void store(float* base, Values values) const {
    put(base, values, [](Reals<kWidth> part) { return Packed<float, kWidth>{part}; });
  }

  // The kernel has made the tensor's type a constant, so no branch on it is left.
  template <class Byte>
  LOCKSTEP_LANES Values load(const BasicTensor<Byte>& tensor, Index row) const {
    if (!tensor.is_16_bit()) return load(tensor.template get<float>(row));
    const auto parts =
        fetch<Pairs<kWidth>>(reinterpret_cast<const std::uint16_t*>(tensor.address(row, 0)));
    return widen(tensor.type, Pairs<kCount>{lanes<kCount / 2>([&](int i) {
                   return parts.v[2 * i / kWidth].values.v[i % (kWidth / 2)];
                 })});
  }

  LOCKSTEP_LANES void store(const Tensor& tensor, Index row, Values values) const {
    if (!tensor.is_16_bit()) return store(tensor.get<float>(row), values);
    put(reinterpret_cast<std::uint16_t*>(tensor.address(row, 0)), values,
        [&](Reals<kWidth> part) { return narrow(tensor.type, part); });
  }

  LOCKSTEP_LANES Vectors shifted(Index by) const { return {offset + by, end + by, step}; }

  LOCKSTEP_LANES Words<kCount> indices() const {
    return lanes<kCount>(
        [&](int i) { return static_cast<std::uint32_t>(offset_of(i / kWidth)) + i % kWidth; });
  }

  LOCKSTEP_LANES Values past(Index index) const {
    return lanes<kCount>([&](int i) {
      return static_cast<float>(offset_of(i / kWidth) - index) + static_cast<float>(i % kWidth);
    });
  }

  LOCKSTEP_LANES Values inside(Values values, float outside = 0) const {
    return lanes<kCount>([&](int i) { return has(i / kWidth) ? values.v[i] : outside; });
  }

  LOCKSTEP_LANES bool has(int part) const { return part == 0 || offset + part * step < end; }
  LOCKSTEP_LANES Index offset_of(int part) const {
    return has(part) ? offset + part * step : offset;
  }

  template <class Vector>
  struct Parts {
    Vector v[kParts];
  };

  template <class Vector, class T>
  LOCKSTEP_LANES Parts<Vector> fetch(const T* base) const {
    Parts<Vector> parts;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      parts.v[part] = *reinterpret_cast<const Vector*>(base + offset_of(part));
    return parts;
  }

  template <class T, class Pack>
  LOCKSTEP_LANES void put(T* base, Values values, const Pack& pack) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      auto vector = pack(lanes<kWidth>([&](int i) { return values.v[part * kWidth + i]; }));
      if (has(part)) *reinterpret_cast<decltype(vector)*>(base + offset_of(part)) = vector;
    }
  }

  Index offset;
  Index end;
  Index step;
};

}  // namespace lockstep::ops::cuda
