// Copies blocks of matrices, for products that want them dense.
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/blocks.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

// Only CPUs with AVX-512 multiply bf16, and transpose enough of it for speed to matter.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

constexpr Index kSquare = 32;
using SquareRows = std::array<const Bf16*, kSquare>;

// These pick the even or odd 128-bit blocks of two vectors. Highway 1.0 has no such shuffle.
HWY_INLINE __m512i even_blocks(__m512i a, __m512i b) {
  return _mm512_maskz_shuffle_i32x4(0xffff, a, b, 0x88);
}
HWY_INLINE __m512i odd_blocks(__m512i a, __m512i b) {
  return _mm512_maskz_shuffle_i32x4(0xffff, a, b, 0xdd);
}

// Each round interleaves rows that lie half a group apart. Three of them transpose the 8 x 8 values
// in each 128 bits, and two more transpose those blocks.
HWY_INLINE void transpose_square(const SquareRows& from, Index column, const Tensor& to) {
  const hn::ScalableTag<std::uint16_t> tag;
  using Vector = hn::Vec<decltype(tag)>;
  const auto inside = hn::FirstN(tag, to.rows);
  Vector groups[4][8];
  for (Index group = 0; group < 4; ++group) {
    Vector rows[8];
#pragma GCC unroll 8
    for (Index i = 0; i < 8; ++i)
      rows[i] = hn::MaskedLoad(
          inside, tag, reinterpret_cast<const std::uint16_t*>(from[8 * group + i] + column));
#pragma GCC unroll 3
    for (int round = 0; round < 3; ++round) {
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) {
        groups[group][2 * i] = hn::InterleaveLower(tag, rows[i], rows[i + 4]);
        groups[group][2 * i + 1] = hn::InterleaveUpper(tag, rows[i], rows[i + 4]);
      }
#pragma GCC unroll 8
      for (Index i = 0; i < 8; ++i) rows[i] = groups[group][i];
    }
  }
  for (Index i = 0; i < 8; ++i) {
    const auto store = [&](Index block, __m512i values) HWY_ATTR {
      if (8 * block + i >= to.rows) return;
      hn::BlendedStore(Vector{values}, hn::FirstN(tag, to.columns), tag,
                       reinterpret_cast<std::uint16_t*>(to.get<Bf16>(8 * block + i)));
    };
    const __m512i even[] = {even_blocks(groups[0][i].raw, groups[1][i].raw),
                            even_blocks(groups[2][i].raw, groups[3][i].raw)};
    const __m512i odd[] = {odd_blocks(groups[0][i].raw, groups[1][i].raw),
                           odd_blocks(groups[2][i].raw, groups[3][i].raw)};
    store(0, even_blocks(even[0], even[1]));
    store(1, even_blocks(odd[0], odd[1]));
    store(2, odd_blocks(even[0], even[1]));
    store(3, odd_blocks(odd[0], odd[1]));
  }
}

void transpose_bf16(std::span<const Bf16* const> rows, const Tensor to) {
  for (Index first = 0; first < to.columns; first += kSquare) {
    const Index count = std::min(kSquare, to.columns - first);
    SquareRows from;
    for (Index i = 0; i < kSquare; ++i) from[i] = rows[first + std::min(i, count - 1)];
    const auto next =
        rows.subspan(first + count).first(std::min(kSquare, to.columns - first - count));
    for (Index column = 0; column < to.rows; column += kSquare) {
      for (const Bf16* row : next) __builtin_prefetch(row + column, 0, 2);
      transpose_square(
          from, column,
          to.block({column, std::min(column + kSquare, to.rows)}, {first, first + count}));
    }
  }
}

#else

void transpose_bf16(std::span<const Bf16* const> rows, const Tensor to) {
  for (Index i = 0; i < to.columns; ++i) {
    for (Index column = 0; column < to.rows; ++column) to.get<Bf16>(column)[i] = rows[i][column];
  }
}

#endif

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(transpose_bf16);

void transpose_block(const ConstTensor& from, const Tensor& to) {
  thread_local Scratch scratch;
  const std::span<const Bf16*> rows = scratch.take<const Bf16*>(from.rows);
  for (Index row = 0; row < from.rows; ++row) rows[row] = from.get<Bf16>(row);
  HWY_DYNAMIC_DISPATCH(transpose_bf16)(rows, to);
}

void transpose_patches(const Window& window, const ConstTensor& images, Range pixels, Range part,
                       const Tensor& to) {
  thread_local std::array<Scratch, 2> scratch;
  const std::span<Bf16> padding = scratch[0].take<Bf16>(window.channels);
  std::ranges::fill(padding, Bf16());
  const std::span<const Bf16*> rows = scratch[1].take<const Bf16*>(pixels.size());
  for (Index tap = part.begin / window.channels; tap * window.channels < part.end; ++tap) {
    const Range own{std::max(part.begin, tap * window.channels),
                    std::min(part.end, (tap + 1) * window.channels)};
    const Index channel = own.begin - tap * window.channels;
    const Index tap_x = tap % window.across.size;
    for (Index line = pixels.begin / window.across.out; line * window.across.out < pixels.end;
         ++line) {
      const Index first = line * window.across.out;
      const Index y = window.down.start_of(line % window.down.out) + tap / window.across.size;
      const Index start = (line / window.down.out * window.down.in + y) * window.across.in;
      for (Index pixel = std::max(first, pixels.begin);
           pixel < std::min(first + window.across.out, pixels.end); ++pixel) {
        const Index x = window.across.start_of(pixel - first) + tap_x;
        const bool inside = y >= 0 && y < window.down.in && x >= 0 && x < window.across.in;
        rows[pixel - pixels.begin] =
            inside ? images.get<Bf16>(start + x) + channel : padding.data();
      }
    }
    HWY_DYNAMIC_DISPATCH(transpose_bf16)
    (rows, to.row_range({own.begin - part.begin, own.end - part.begin}));
  }
}

void copy_block(const ConstTensor& from, const Tensor& to) {
  for (Index row = 0; row < from.rows; ++row) {
    prefetch_later_row(from, row, {0, from.columns});
    std::memcpy(to.address(row, 0), from.address(row, 0), from.columns * element_bytes(from.type));
  }
}

}  // namespace lockstep::ops::cpu
#endif
