// How a thread reads and writes its values: 16 bytes at a time, wherever they are aligned.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ops/cuda/lanes.cuh"

namespace lockstep::ops::cuda {

// Its alignment lets the compiler move it in the widest accesses.
template <class T, int kCount>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Packed {
  Lanes<T, kCount> values;
};

// Values of 16 bits, two to a word.
template <int kCount>
using Pairs = Packed<std::uint32_t, kCount / 2>;

template <int kCount>
LOCKSTEP_LANES Pairs<kCount> narrow(DType type, Reals<kCount> values) {
  const auto convert = [&](const auto& pair_of) {
    return Pairs<kCount>{lanes<kCount / 2>([&](int i) {
      const auto pair = pair_of(values.v[2 * i], values.v[2 * i + 1]);
      return std::uint32_t{pair.x} | (std::uint32_t{pair.y} << 16);
    })};
  };
  if (type == DType::kBf16)
    return convert(
        [](float a, float b) -> __nv_bfloat162_raw { return __floats2bfloat162_rn(a, b); });
  return convert([](float a, float b) -> __half2_raw { return __floats2half2_rn(a, b); });
}

template <int kWords>
LOCKSTEP_LANES std::uint16_t half_in(Packed<std::uint32_t, kWords> pairs, int i) {
  return static_cast<std::uint16_t>(pairs.values.v[i / 2] >> (i % 2 * 16));
}

template <int kWords>
LOCKSTEP_LANES Reals<2 * kWords> widen(DType type, Packed<std::uint32_t, kWords> pairs) {
  if (type == DType::kBf16)
    return lanes<2 * kWords>([&](int i) { return from_bf16(half_in(pairs, i)); });
  return lanes<2 * kWords>(
      [&](int i) { return __half2float(__ushort_as_half(half_in(pairs, i))); });
}

// One thread's kCount elements from `offset` on. Those at or past `end` read as zero.
template <int kCount>
struct Elements {
  using Values = Reals<kCount>;
  using PackedFloats = Packed<float, kCount>;

  LOCKSTEP_LANES Values load(const float* base) const {
    if (is_whole<PackedFloats>(base)) {
      const PackedFloats whole = *reinterpret_cast<const PackedFloats*>(base + offset);
      return whole.values;
    }
    return lanes<kCount>([&](int i) { return exists(i) ? base[offset + i] : 0.0F; });
  }

  LOCKSTEP_LANES void store(float* base, Values values) const {
    if (is_whole<PackedFloats>(base))
      return void(*reinterpret_cast<PackedFloats*>(base + offset) = PackedFloats{values});
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (exists(i)) base[offset + i] = values.v[i];
    }
  }

  // The type is the same for all threads, so these branches never diverge within a warp.
  template <class Byte>
  LOCKSTEP_LANES Values load(const BasicTensor<Byte>& tensor, Index row) const {
    if (!tensor.is_16_bit()) return load(tensor.template get<float>(row));
    const auto* base = reinterpret_cast<const std::uint16_t*>(tensor.address(row, 0));
    if (is_whole<Pairs<kCount>>(base))
      return widen(tensor.type, *reinterpret_cast<const Pairs<kCount>*>(base + offset));
    const auto half = [&](int i) -> std::uint32_t { return exists(i) ? base[offset + i] : 0; };
    return widen(tensor.type, Pairs<kCount>{lanes<kCount / 2>(
                                  [&](int i) { return half(2 * i) | (half(2 * i + 1) << 16); })});
  }

  LOCKSTEP_LANES void store(const Tensor& tensor, Index row, Values values) const {
    if (!tensor.is_16_bit()) return store(tensor.get<float>(row), values);
    auto* base = reinterpret_cast<std::uint16_t*>(tensor.address(row, 0));
    const Pairs<kCount> pairs = narrow(tensor.type, values);
    if (is_whole<Pairs<kCount>>(base))
      return void(*reinterpret_cast<Pairs<kCount>*>(base + offset) = pairs);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (exists(i)) base[offset + i] = half_in(pairs, i);
    }
  }

  LOCKSTEP_LANES Elements shifted(Index by) const { return {offset + by, end + by}; }

  LOCKSTEP_LANES Words<kCount> indices() const {
    return lanes<kCount>([&](int i) { return static_cast<std::uint32_t>(offset + i); });
  }

  LOCKSTEP_LANES Values past(Index index) const {
    return lanes<kCount>([](int i) { return static_cast<float>(i); }) +
           static_cast<float>(offset - index);
  }

  LOCKSTEP_LANES Values inside(Values values, float outside = 0) const {
    if (exists(kCount - 1)) return values;
    return lanes<kCount>([&](int i) { return exists(i) ? values.v[i] : outside; });
  }

  LOCKSTEP_LANES bool exists(int i) const { return i < end - offset; }

  template <class Whole, class T>
  LOCKSTEP_LANES bool is_whole(const T* base) const {
    return exists(kCount - 1) &&
           reinterpret_cast<std::uintptr_t>(base + offset) % alignof(Whole) == 0;
  }

  Index offset;
  Index end;
};

template <int kCount>
constexpr Index grid_over(Extent extent) {
  return blocks_for(extent.rows * ceil_div(extent.columns, kCount));
}

// Spreads a matrix over the whole grid, however long its rows are. Calls body(row, at).
template <int kCount, class Body>
LOCKSTEP_LANES void for_each_element(Extent extent, const Body& body) {
  const Index across = ceil_div(extent.columns, kCount);
  for_each_item(extent.rows * across, [&](Index number) {
    const Index row = extent.rows == 1 ? 0 : number / across;
    body(row, Elements<kCount>{(number - row * across) * kCount, extent.columns});
  });
}

}  // namespace lockstep::ops::cuda
