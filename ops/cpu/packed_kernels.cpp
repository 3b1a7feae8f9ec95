#include "ops/cpu/packed_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/packed_kernels.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2

// Twelve of the sixteen registers hold a patch of the result.
constexpr Index kPatchRows = 6;
constexpr Index kPanel = PackedKernels::kPanel;
constexpr Index kLineValues = 16;

// Up to kPatchRows rows of the left operand. Packed, they lie side by side in one vector for each
// step of the depth.
struct Strip {
  const float* values;
  Index row_step;
  Index rows;
};

// The old results are asked for at the start and added at the end, which hides their latency.
template <int kRows, bool kPacked>
HWY_INLINE void multiply_patch(Strip left, Panels right, Index depth, float* out, Index out_step,
                               bool adds) {
  FloatVector sums[kRows][2];
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    sums[row][0] = sums[row][1] = hn::Zero(kFloats);
    hwy::Prefetch(out + row * out_step + kPanel - 1);
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    const FloatVector low = hn::Load(kFloats, right.values + k * right.depth_step);
    const FloatVector high = hn::Load(kFloats, right.values + k * right.depth_step + kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const FloatVector factor =
          hn::Set(kFloats, left.values[kPacked ? k * kLanes + row : row * left.row_step + k]);
      sums[row][0] = hn::MulAdd(factor, low, sums[row][0]);
      sums[row][1] = hn::MulAdd(factor, high, sums[row][1]);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < 2 * kRows; ++i) {
    float* at = out + i / 2 * out_step + i % 2 * kLanes;
    const FloatVector sum = sums[i / 2][i % 2];
    hn::StoreU(adds ? hn::Add(hn::LoadU(kFloats, at), sum) : sum, kFloats, at);
  }
}

template <bool kPacked, int kRows = kPatchRows>
HWY_NOINLINE void multiply_strip(Strip left, Panels right, Index depth, float* out, Index columns,
                                 Index out_step, bool adds) {
  if constexpr (kRows > 1) {
    if (left.rows < kRows)
      return multiply_strip<kPacked, kRows - 1>(left, right, depth, out, columns, out_step, adds);
  }
  Index first = 0;
  for (; first + kPanel <= columns; first += kPanel) {
    // Each patch fetches one cache line of each row of the next strip.
    for (int row = kRows; !kPacked && first < depth && row < kRows + kPatchRows; ++row)
      __builtin_prefetch(left.values + row * left.row_step + first, 0, 2);
    multiply_patch<kRows, kPacked>(left, right.from_column(first), depth, out + first, out_step,
                                   adds);
  }
  if (first == columns) return;
  float edge[kRows][kPanel] = {};
  for (int row = 0; adds && row < kRows; ++row)
    std::copy_n(out + row * out_step + first, columns - first, edge[row]);
  multiply_patch<kRows, kPacked>(left, right.from_column(first), depth, &edge[0][0], kPanel, adds);
  for (int row = 0; row < kRows; ++row)
    std::copy_n(edge[row], columns - first, out + row * out_step + first);
}

// Four values from each of eight rows become four vectors.
HWY_INLINE void transpose_4x8(const float* from, Index step, float* to) {
  const hn::Half<FloatTag> half;
  const hn::Repartition<double, FloatTag> pairs;
  const auto rows = [&](Index i) HWY_ATTR {
    return hn::Combine(kFloats, hn::LoadU(half, from + (i + 4) * step),
                       hn::LoadU(half, from + i * step));
  };
  const FloatVector a = rows(0);
  const FloatVector b = rows(1);
  const FloatVector c = rows(2);
  const FloatVector d = rows(3);
  const auto store_two = [&](FloatVector ab, FloatVector cd, float* at) HWY_ATTR {
    hn::Store(hn::BitCast(kFloats, hn::InterleaveLower(pairs, hn::BitCast(pairs, ab),
                                                       hn::BitCast(pairs, cd))),
              kFloats, at);
    hn::Store(hn::BitCast(kFloats, hn::InterleaveUpper(pairs, hn::BitCast(pairs, ab),
                                                       hn::BitCast(pairs, cd))),
              kFloats, at + kPanel);
  };
  store_two(hn::InterleaveLower(kFloats, a, b), hn::InterleaveLower(kFloats, c, d), to);
  store_two(hn::InterleaveUpper(kFloats, a, b), hn::InterleaveUpper(kFloats, c, d),
            to + 2 * kPanel);
}

void pack_right(const Operand& right, float* packed) {
  const Range depth{0, right.rows()};
  const Range columns{0, right.columns()};
  const Index whole = columns.size() / kPanel * kPanel;
  const bool flipped = right.transposed;
  const Index depth_step = flipped ? 1 : right.matrix.stride;
  const Index column_step = flipped ? right.matrix.stride : 1;
  const float* from = right.matrix.get<float>();
  const auto address = [&](Index k, Index column) {
    return packed + (column / kPanel * depth.size() + k) * kPanel + column % kPanel;
  };
  const auto pack_singly = [&](Range ks, Range some) {
    for (Index k = ks.begin; k < ks.end; ++k) {
      for (Index column = some.begin; column < some.end; ++column) {
        *address(k, column) =
            column < columns.size() ? from[k * depth_step + column * column_step] : 0;
      }
    }
  };
  if (flipped) {
    const Index fours = depth.size() / 4 * 4;
    for (Index column = 0; column < whole; column += kLanes) {
      for (Index k = 0; k < fours; k += 4) {
        // The next eight rows, two of their cache lines at a time.
        const float* next = from + (column + kLanes + k % kLineValues / 2) * column_step + k;
        hwy::Prefetch(next);
        hwy::Prefetch(next + column_step);
        transpose_4x8(from + column * column_step + k, column_step, address(k, column));
      }
    }
    pack_singly({fours, depth.size()}, {0, whole});
  } else {
    // Several rows at once: the panels' stride is a power of two, which the cache takes badly.
    constexpr Index kTogether = 8;
    for (Index first = 0; first < depth.size(); first += kTogether) {
      for (Index column = 0; column < whole; column += kPanel) {
        for (Index k = first; k < std::min(first + kTogether, depth.size()); ++k) {
          hwy::Prefetch(from + (k + kTogether) * depth_step + column);
          std::memcpy(address(k, column), from + k * depth_step + column, kPanel * sizeof(float));
        }
      }
    }
  }
  pack_singly({0, depth.size()}, {whole, round_up(columns.size(), kPanel)});
}

// Points the strips at copies of their columns of `matrix`.
void pack_left(const ConstTensor& matrix, std::span<Strip> strips) {
  constexpr Index kRowsAhead = 8;
  constexpr Index kStripValues = PackedKernels::kDepth * kLanes + kLineValues;  // Spreads the sets.
  thread_local Scratch scratch;
  float* packed = scratch.take(std::ssize(strips) * kStripValues).data();
  const float* first = matrix.get<float>();
  // A vector that would reach past the last column starts earlier.
  std::array<Index, PackedKernels::kRows / kPatchRows> starts{};
  for (size_t i = 0; i < strips.size(); ++i) {
    const Index column = strips[i].values - first;
    starts[i] = std::max<Index>(0, std::min(column, matrix.columns - kLanes));
    strips[i].values = packed + i * kStripValues + column - starts[i];
  }
  for (Index k = 0; k < matrix.rows; ++k) {
    const float* row = first + k * matrix.stride;
    for (Index i = 0; i < matrix.columns + kLineValues; i += kLineValues)
      hwy::Prefetch(row + kRowsAhead * matrix.stride + i);
    for (size_t i = 0; i < strips.size(); ++i) {
      hn::Store(matrix.columns < kLanes ? load_first(kFloats, row, matrix.columns)
                                        : hn::LoadU(kFloats, row + starts[i]),
                kFloats, packed + i * kStripValues + k * kLanes);
    }
  }
}

// Strips are about equal, since one of few rows would leave the multipliers waiting.
void multiply_band(const Operand& left, Panels right, const Tensor& out, bool adds) {
  std::array<Strip, PackedKernels::kRows / kPatchRows> all{};
  const std::span strips(all.data(), ceil_div(out.rows, kPatchRows));
  const Index row_step = left.transposed ? 1 : left.matrix.stride;
  for (Index i = 0; i < std::ssize(strips); ++i) {
    const Range rows = piece_of({0, out.rows}, i, std::ssize(strips));
    strips[i] = {left.matrix.get<float>() + rows.begin * row_step, row_step, rows.size()};
  }
  if (left.transposed) pack_left(left.matrix, strips);
  const auto multiply = left.transposed ? multiply_strip<true> : multiply_strip<false>;
  const Index depth = left.columns();
  for (Index first = 0; first < out.columns; first += PackedKernels::kColumns) {
    float* results = out.get<float>() + first;
    for (const Strip& strip : strips) {
      multiply(strip, right.from_column(first), depth, results,
               std::min(PackedKernels::kColumns, out.columns - first), out.stride, adds);
      results += strip.rows * out.stride;
    }
  }
}

void multiply_block(const Operand& left, Panels right, const Tensor& out, bool adds) {
  const Index bands = ceil_div(out.rows, PackedKernels::kRows);
  for (Index band = 0; band < bands; ++band) {
    const Range rows = piece_of({0, out.rows}, band, bands, kPatchRows);
    multiply_band(left.block(rows, {0, left.columns()}), right, out.row_range(rows), adds);
  }
}

const PackedKernels* own_kernels() {
  static constexpr PackedKernels kKernels{pack_right, multiply_block};
  return &kKernels;
}

#else

const PackedKernels* own_kernels() { return nullptr; }

#endif

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(own_kernels);

const PackedKernels* packed_kernels() { return HWY_DYNAMIC_DISPATCH(own_kernels)(); }

}  // namespace lockstep::ops::cpu
#endif
