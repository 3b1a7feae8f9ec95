// fp32 matrix products for AVX2. There oneDNN 2.6 takes up to twice as long on the tiles of
// training, which it reads in place, and still a tenth longer on dense copies of them.
//
// Each result is one chain of fused multiply-adds in the order of the depth, so the way that the
// work is cut changes no bit.
#include <memory>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/packed_product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2

// Twelve of the sixteen registers hold a patch of the result.
constexpr Index kPatchRows = 6;
constexpr Index kPanel = 2 * kLanes;
// A block of the right operand stays in the second-level cache while all rows pass by it.
constexpr Index kDepth = 256;
constexpr Index kLeftRows = 8 * kPatchRows;

struct Packed {
  alignas(64) float right[kDepth * kPackedColumns];  // Panels of [depth, kPanel].
  alignas(64) float left[kDepth * kLeftRows];        // [depth, kLeftRows], if it is transposed.
};

struct Left {
  const float* values;
  Index row_step;  // 1 where it was packed.
};

template <int kRows, bool kPackedLeft>
HWY_INLINE void multiply_patch(Left left, const float* panel, Index depth, float* out,
                               Index out_step, bool adds) {
  FloatVector sums[kRows][2];
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    sums[row][0] = adds ? hn::LoadU(kFloats, out + row * out_step) : hn::Zero(kFloats);
    sums[row][1] = adds ? hn::LoadU(kFloats, out + row * out_step + kLanes) : hn::Zero(kFloats);
    hwy::Prefetch(out + row * out_step + kPanel);
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    const FloatVector low = hn::Load(kFloats, panel + k * kPanel);
    const FloatVector high = hn::Load(kFloats, panel + k * kPanel + kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const FloatVector factor = hn::Set(
          kFloats, left.values[kPackedLeft ? k * kLeftRows + row : row * left.row_step + k]);
      sums[row][0] = hn::MulAdd(factor, low, sums[row][0]);
      sums[row][1] = hn::MulAdd(factor, high, sums[row][1]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    hn::StoreU(sums[row][0], kFloats, out + row * out_step);
    hn::StoreU(sums[row][1], kFloats, out + row * out_step + kLanes);
  }
}

// Up to kPatchRows rows, across the packed block.
template <bool kPackedLeft, int kRows = kPatchRows>
HWY_NOINLINE void multiply_strip(Left left, Index rows, const float* right, Index depth, float* out,
                                 Index columns, Index out_step, bool adds) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return multiply_strip<kPackedLeft, kRows - 1>(left, rows, right, depth, out, columns,
                                                    out_step, adds);
  }
  Index first = 0;
  for (; first + kPanel <= columns; first += kPanel) {
    multiply_patch<kRows, kPackedLeft>(left, right + first * depth, depth, out + first, out_step,
                                       adds);
  }
  if (first == columns) return;
  float edge[kRows][kPanel] = {};
  for (int row = 0; adds && row < kRows; ++row)
    std::copy_n(out + row * out_step + first, columns - first, edge[row]);
  multiply_patch<kRows, kPackedLeft>(left, right + first * depth, depth, &edge[0][0], kPanel, adds);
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

void pack_right(const Matmul& op, Range depth, Range columns, float* packed) {
  const Index whole = columns.size() / kPanel * kPanel;
  const bool flipped = op.right.transposed;
  const Index depth_step = flipped ? 1 : op.right.matrix.stride;
  const Index column_step = flipped ? op.right.matrix.stride : 1;
  const float* from =
      &op.right.matrix.get<float>()[depth.begin * depth_step + columns.begin * column_step];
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
      for (Index k = 0; k < fours; k += 4)
        transpose_4x8(from + column * column_step + k, column_step, address(k, column));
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

void multiply_tile(const Matmul& op, Range rows, Range columns) {
  thread_local const auto packed = std::make_unique<Packed>();
  const Index blocks = ceil_div(op.depth(), kDepth);
  for (Index block = 0; block < blocks; ++block) {
    const Range depth = piece_of({0, op.depth()}, block, blocks, 4);
    const bool adds = op.accumulate || block > 0;
    pack_right(op, depth, columns, packed->right);
    for (Index row = rows.begin; row < rows.end; row += kPatchRows) {
      float* out = &op.out.get<float>()[row * op.out.stride + columns.begin];
      if (!op.left.transposed) {
        multiply_strip<false>(
            {&op.left.matrix.get<float>()[row * op.left.matrix.stride + depth.begin],
             op.left.matrix.stride},
            rows.end - row, packed->right, depth.size(), out, columns.size(), op.out.stride, adds);
        continue;
      }
      const Index inside = (row - rows.begin) % kLeftRows;
      for (Index k = 0; inside == 0 && k < depth.size(); ++k) {
        std::copy_n(&op.left.matrix.get<float>()[(depth.begin + k) * op.left.matrix.stride + row],
                    std::min(kLeftRows, rows.end - row), packed->left + k * kLeftRows);
      }
      multiply_strip<true>({packed->left + inside, 1}, rows.end - row, packed->right, depth.size(),
                           out, columns.size(), op.out.stride, adds);
    }
  }
}

TileProduct own_product() { return multiply_tile; }

#else

TileProduct own_product() { return nullptr; }

#endif

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(own_product);

TileProduct packed_product() { return HWY_DYNAMIC_DISPATCH(own_product)(); }

}  // namespace lockstep::ops::cpu
#endif
