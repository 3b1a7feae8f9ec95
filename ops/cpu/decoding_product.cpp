// Products of a few rows by weights, as in generating text. Their time is that of reading the
// weights, so those are read once, in the order in which they lie, and in whatever type they have.
//
// A row's bits do not depend on how many rows there are. Sums go in short chains: one long one
// would put GPT-2's large logits off by 1e-3.
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/decoding_product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kRowsTogether = 3;

HWY_INLINE Real multiply_add(Real a, Real b, Real c) { return hn::MulAdd(a.v, b.v, c.v); }

// Adds `kChain` rows of the weights, from `first` on, to the sums of `kRows` rows.
template <DType kType, Index kRows, Index kChain>
HWY_INLINE void add_weight_rows(const ConstTensor& left, ConstTensor weights, Index first,
                                const Tensor& sums) {
  constexpr Index kRowsAhead = 16;
  weights.type = kType;
  Real factors[kRows][kChain];
  for (Index row = 0; row < kRows; ++row) {
    for (Index k = 0; k < kChain; ++k) factors[row][k] = left.get<float>(row)[first + k];
  }
  float* totals = sums.get<float>();
  const Index stride = sums.stride;
  for_lanes({0, weights.columns}, [&](auto at) HWY_ATTR {
    Real chains[kRows];
#pragma GCC unroll 8
    for (Index k = 0; k < kChain; ++k) {
      if (at.offset * element_bytes(kType) % 64 == 0)
        hwy::Prefetch(weights.address(first + k + kRowsAhead, at.offset));
      const Real weight = at.load(weights, first + k);
#pragma GCC unroll 3
      for (Index row = 0; row < kRows; ++row)
        chains[row] = multiply_add(factors[row][k], weight, chains[row]);
    }
#pragma GCC unroll 3
    for (Index row = 0; row < kRows; ++row)
      at.store(totals + row * stride, at.load(totals + row * stride) + chains[row]);
  });
}

// Multiplies `kRows` rows by `kCount` rows of transposed weights, from `first` on.
template <DType kType, Index kRows, Index kCount>
HWY_INLINE void dot_weight_rows(const ConstTensor& left, ConstTensor weights, Index first,
                                const Tensor& sums) {
  weights.type = kType;
  const float* factors = left.get<float>();
  Real chains[kRows][kCount];
  for_lanes({0, weights.columns}, [&](auto at) HWY_ATTR {
#pragma GCC unroll 4
    for (Index i = 0; i < kCount; ++i) {
      hwy::Prefetch(weights.address(first + i + 2 * kCount, at.offset));
      const Real weight = at.load(weights, first + i);
#pragma GCC unroll 3
      for (Index row = 0; row < kRows; ++row)
        chains[row][i] = multiply_add(at.load(factors + row * left.stride), weight, chains[row][i]);
    }
  });
  for (Index row = 0; row < kRows; ++row) {
    for (Index i = 0; i < kCount; ++i)
      sums.get<float>(row)[first + i] = Team::total(chains[row][i]);
  }
}

// All rows take their turn on a few rows of the weights, while those are in the cache.
template <DType kType, bool kTransposed, Index kCount>
HWY_NOINLINE HWY_FLATTEN void take_weight_rows(const ConstTensor left, const ConstTensor weights,
                                               Range some, const Tensor sums) {
  const auto take = [&]<Index kRows>(Index first, Index row) HWY_ATTR {
    const ConstTensor factors(left.address(row, 0), left.type, kRows, left.stride);
    const Tensor totals(sums.address(row, 0), sums.type, kRows, sums.stride);
    if constexpr (kTransposed) {
      dot_weight_rows<kType, kRows, kCount>(factors, weights, first, totals);
    } else {
      add_weight_rows<kType, kRows, kCount>(factors, weights, first, totals);
    }
  };
  for (Index first = some.begin; first < some.end; first += kCount) {
    Index row = 0;
    for (; row + kRowsTogether <= left.rows; row += kRowsTogether)
      take.template operator()<kRowsTogether>(first, row);
    for (; row < left.rows; ++row) take.template operator()<1>(first, row);
  }
}

template <DType kType, bool kTransposed>
void multiply_as(const ConstTensor& left, const ConstTensor& weights, const Tensor& sums) {
  constexpr Index kCount = kTransposed ? 4 : 8;
  const Index whole = weights.rows / kCount * kCount;
  take_weight_rows<kType, kTransposed, kCount>(left, weights, {0, whole}, sums);
  take_weight_rows<kType, kTransposed, 1>(left, weights, {whole, weights.rows}, sums);
}

// `sums` must be zero.
void multiply_strip(const ConstTensor& left, const Operand& right, const Tensor& sums) {
  const auto multiply = [&]<DType kType>() HWY_ATTR {
    (right.transposed ? multiply_as<kType, true> : multiply_as<kType, false>)(left, right.matrix,
                                                                              sums);
  };
  switch (right.matrix.type) {
    case DType::kFp32: return multiply.template operator()<DType::kFp32>();
    case DType::kBf16: return multiply.template operator()<DType::kBf16>();
    case DType::kFp16: return multiply.template operator()<DType::kFp16>();
  }
}

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(multiply_strip);

// Wide strips read long runs of memory. How the columns are cut changes no bit.
void multiply_for_decoding(ThreadPool& pool, const Matmul& op) {
  constexpr Index kWidestStrip = 2048;
  const Index strips = round_up(ceil_div(op.out.columns, kWidestStrip), pool.threads());
  thread_local Scratch left_scratch;
  const ConstTensor left = as_type(DType::kFp32, op.left.matrix, left_scratch);
  const Range rows{0, left.rows};
  pool.for_each(strips, [&](Index strip) {
    const Range columns = piece_of({0, op.out.columns}, strip, strips, 32);
    if (columns.empty()) return;
    thread_local Scratch scratch;
    const Tensor sums = scratch.matrix(DType::kFp32, rows.size(), columns.size());
    run_here(Zero{sums.bytes()});
    HWY_DYNAMIC_DISPATCH(multiply_strip)(left, op.right.block({0, op.depth()}, columns), sums);
    store_sums(sums, op.out.block(rows, columns), op.epilogue.block(rows, columns), op.accumulate);
  });
}

}  // namespace lockstep::ops::cpu
#endif
