// Products of a few rows by weights that do not change, as in generating text. Their time is that
// of reading the weights, so those are packed once into panels that are read from start to end, and
// in bf16 if that loses nothing, as with most published models.
//
// Each result is summed in the order of the depth, so a row's bits do not depend on how many rows
// there are. It goes in short chains: one long one would put GPT-2's large logits off by 1e-3.
#include "ops/cpu/kernels.h"
#include "ops/cpu/packed_weights.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/decoding_product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

// Twelve registers hold the sums of three rows.
constexpr Index kPanelVectors = 4;
constexpr Index kRowsTogether = 3;
constexpr Index kPanel = kPanelVectors * kLanes;

template <class T>
HWY_INLINE FloatVector load_weights(const T* weights) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(kFloats, weights);
  } else {
    return load_halves(kDTypeOf<T>, reinterpret_cast<const std::uint16_t*>(weights)).v;
  }
}

template <class T, Index kRows>
HWY_NOINLINE void multiply_rows(const ConstTensor left, const T* panel, const Tensor sums) {
  constexpr Index kBytesAhead = 2048;
  constexpr Index kCacheLine = 64;
  constexpr Index kChain = 64;
  const float* factors = left.get<float>();
  for (Index start = 0; start < left.columns; start += kChain) {
    FloatVector totals[kRows * kPanelVectors];
    for (FloatVector& total : totals) total = hn::Zero(kFloats);
    for (Index k = start; k < std::min(start + kChain, left.columns); ++k, panel += kPanel) {
      for (Index byte = 0; byte < kPanel * Index{sizeof(T)}; byte += kCacheLine)
        hwy::Prefetch(reinterpret_cast<const char*>(panel) + kBytesAhead + byte);
#pragma GCC unroll 4
      for (Index i = 0; i < kPanelVectors; ++i) {
        const FloatVector weights = load_weights(panel + i * kLanes);
#pragma GCC unroll 3
        for (Index row = 0; row < kRows; ++row) {
          FloatVector& total = totals[row * kPanelVectors + i];
          total = hn::MulAdd(hn::Set(kFloats, factors[row * left.stride + k]), weights, total);
        }
      }
    }
#pragma GCC unroll 12
    for (Index i = 0; i < kRows * kPanelVectors; ++i) {
      float* sum = sums.get<float>(i / kPanelVectors) + i % kPanelVectors * kLanes;
      hn::StoreU(start == 0 ? totals[i] : hn::Add(totals[i], hn::LoadU(kFloats, sum)), kFloats,
                 sum);
    }
  }
}

template <class T>
void multiply_panel_of(const ConstTensor& left, const T* panel, const Tensor& sums) {
  for (Index row = 0; row < left.rows;) {
    const Range some{row, row + (left.rows - row < kRowsTogether ? 1 : kRowsTogether)};
    const auto multiply = some.size() == 1 ? multiply_rows<T, 1> : multiply_rows<T, kRowsTogether>;
    multiply(left.row_range(some), panel, sums.row_range(some));
    row = some.end;
  }
}

void multiply_panel(const ConstTensor& left, const ConstTensor& panel, const Tensor& sums) {
  switch (panel.type) {
    case DType::kFp32: return multiply_panel_of(left, panel.get<float>(), sums);
    case DType::kBf16: return multiply_panel_of(left, panel.get<Bf16>(), sums);
    case DType::kFp16: return multiply_panel_of(left, panel.get<Fp16>(), sums);
  }
}

Index panel_width() { return kPanel; }

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {
namespace {

HWY_EXPORT(multiply_panel);
HWY_EXPORT(panel_width);

DType narrowest_exact_type(const ConstTensor& weights) {
  if (weights.is_16_bit()) return weights.type;
  for (Index row = 0; row < weights.rows; ++row) {
    std::uint32_t bits = 0;
    for (const float value : ConstFloats(weights.get<float>(row), weights.columns))
      bits |= bits_of(value);
    if ((bits & 0xffff) != 0) return DType::kFp32;
  }
  return DType::kBf16;
}

// The last panel is filled up with zeros.
void pack_panel(const Operand& weights, const Tensor& panel) {
  thread_local std::array<Scratch, 2> room;
  if (weights.columns() < panel.columns) run_here(Zero{panel.bytes()});
  const Tensor used = panel.column_range({0, weights.columns()});
  if (!weights.transposed) return run_here(cast(weights.matrix, used));
  const ConstTensor wide = as_type(DType::kFp32, weights.matrix, room[0]);
  const Tensor flipped = room[1].matrix(DType::kFp32, used.rows, used.columns);
  for (Index column = 0; column < used.columns; ++column) {
    const float* from = wide.get<float>(column);
    float* to = flipped.get<float>() + column;
    for (Index k = 0; k < used.rows; ++k) to[k * used.columns] = from[k];
  }
  run_here(cast(flipped, used));
}

}  // namespace

void multiply_for_decoding(ThreadPool& pool, const Matmul& op, PackedWeights& cache) {
  constexpr Index kTaskWeights = Index{1} << 16;
  const Index width = HWY_DYNAMIC_DISPATCH(panel_width)();
  const Index count = ceil_div(op.out.columns, width);
  const Index depth = op.depth();
  const ConstTensor& weights = op.right.matrix;
  // In a narrower type, half of this memory is never touched, and so never taken.
  const PackedWeights::Copy copy =
      cache.find(weights, op.right.version, PackedWeights::Use::kPanels, {width, depth},
                 count * depth * width * element_bytes(weights.type));
  if (copy.is_stale) copy.type = narrowest_exact_type(weights);
  const Tensor panels(copy.bytes.data(), copy.type, count * depth, width);
  thread_local Scratch left_room;
  const ConstTensor left = as_type(DType::kFp32, op.left.matrix, left_room);
  const Range rows{0, left.rows};
  pool.for_tiles(count, ceil_div(kTaskWeights, depth * width), [&](Range some) {
    thread_local Scratch room;
    const Tensor sums = room.matrix(DType::kFp32, rows.size(), some.size() * width);
    for (Index i = some.begin; i < some.end; ++i) {
      const Tensor panel = panels.row_range({i * depth, (i + 1) * depth});
      if (copy.is_stale)
        pack_panel(
            op.right.block({0, depth}, {i * width, std::min((i + 1) * width, op.out.columns)}),
            panel);
      const Index first = (i - some.begin) * width;
      HWY_DYNAMIC_DISPATCH(multiply_panel)(left, panel, sums.column_range({first, first + width}));
    }
    const Range columns{some.begin * width, std::min(some.end * width, op.out.columns)};
    store_sums(sums.column_range({0, columns.size()}), op.out.block(rows, columns),
               op.epilogue.block(rows, columns), op.accumulate);
  });
}

}  // namespace lockstep::ops::cpu
#endif
