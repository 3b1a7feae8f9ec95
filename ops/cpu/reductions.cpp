// Sums, and the ops that need them over whole rows.
#include <cmath>
#include <numeric>

#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/reductions.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

#include "ops/math/all.inl"

// Ops come by value, so that the compiler knows that no store changes them.
template <WholeRowOp Chosen>
HWY_NOINLINE HWY_FLATTEN void apply_to(const Chosen op, Range rows) {
  for (Index row = rows.begin; row < rows.end; ++row) apply(op, row, Team{op.whole_rows().columns});
}

void apply_to_rows(const Op& op, Range rows) {
  std::visit(
      [&]<class Chosen>(const Chosen& chosen) {
        if constexpr (WholeRowOp<Chosen>) apply_to(chosen, rows);
      },
      op);
}

// A few rows at a time are summed in a register, which is faster and loses less.
template <ColumnOp Chosen>
HWY_NOINLINE HWY_FLATTEN void sum_columns_of(const Chosen op, Range rows, Range columns,
                                             float* firsts, float* seconds) {
  constexpr Index kTogether = 8;
  for (Index begin = rows.begin; begin < rows.end; begin += kTogether) {
    const Index end = std::min(begin + kTogether, rows.end);
    for_lanes(columns, [&](auto at) HWY_ATTR {
      Real first;
      Real second;
      for (Index row = begin; row < end; ++row) {
        const Terms own = terms(op, row, at);
        first = first + own.first;
        second = second + own.second;
      }
      at.store(firsts, at.load(firsts) + first);
      if (seconds != nullptr) at.store(seconds, at.load(seconds) + second);
    });
  }
}

// Accumulates into `firsts` and `seconds`.
void sum_columns(const Op& op, Range rows, Range columns, float* firsts, float* seconds) {
  std::visit(
      [&]<class Chosen>(const Chosen& chosen) {
        if constexpr (ColumnOp<Chosen>) sum_columns_of(chosen, rows, columns, firsts, seconds);
      },
      op);
}

double reduce_sum(Summand summand, ConstFloats values) {
  constexpr Index kRun = 4096;  // Short enough for fp32 to lose little.
  double total = 0;
  for (Index begin = 0; begin < std::ssize(values); begin += kRun) {
    const Index end = std::min(begin + kRun, std::ssize(values));
    WideSum sum;
    const auto add = [&](const float* group, auto at) HWY_ATTR {
      const Real value = at.load(group);
      sum.add(at.offset, summand == Summand::kSquare ? value * value : value);
    };
    Index group = begin;
    for (; group + WideSum::kWidth <= end; group += WideSum::kWidth) {
#pragma GCC unroll 16
      for (Index i = 0; i < WideSum::kWidth; i += kLanes) add(&values[group], Whole{i});
    }
    for_lanes({0, end - group}, [&](auto at) HWY_ATTR { add(&values[group], at); });
    total += sum.total();
  }
  return total;
}

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {
namespace {

HWY_EXPORT(apply_to_rows);
HWY_EXPORT(sum_columns);
HWY_EXPORT(reduce_sum);

}  // namespace

void run_whole_rows(ThreadPool& pool, const Op& op, Extent extent) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(apply_to_rows), op, extent.rows,
            ceil_div(kTaskValues, extent.columns * extent.cost));
}

// A tall matrix is cut into bands, whose sums are then summed.
void run_columns(ThreadPool& pool, const Op& op, const ColumnTotals& totals) {
  constexpr Index kTaskColumns = 512;
  constexpr Index kBandRows = 1024;
  const Index rows = totals.extent.rows;
  const Index columns = totals.extent.columns;
  const Index strips = ceil_div(columns, kTaskColumns);
  const Index bands = std::clamp<Index>(rows / kBandRows, 1, kBandRows);
  thread_local std::array<Scratch, 2> scratch;
  const std::array<Tensor, 2> outs{totals.first, totals.second};
  std::array<Tensor, 2> sums = outs;
  for (size_t i = 0; bands > 1 && i < sums.size(); ++i) {
    if (!outs[i].empty()) sums[i] = scratch[i].matrix(DType::kFp32, bands, columns);
  }
  pool.for_each(bands * strips, [&](Index tile) {
    const Range strip = piece_of({0, columns}, tile % strips, strips, 16);
    std::array<float*, 2> own{};
    for (size_t i = 0; i < sums.size() && !sums[i].empty(); ++i) {
      own[i] = sums[i].get<float>(tile / strips);
      if (bands > 1 || !totals.accumulate) std::fill_n(own[i] + strip.begin, strip.size(), 0.0F);
    }
    HWY_DYNAMIC_DISPATCH(sum_columns)
    (op, piece_of({0, rows}, tile / strips, bands), strip, own[0], own[1]);
  });
  for (size_t i = 0; bands > 1 && i < sums.size(); ++i) {
    if (!outs[i].empty()) run(pool, ColumnSums{sums[i], outs[i], totals.accumulate});
  }
}

void run(ThreadPool& pool, const ReduceSum& op) {
  std::array<double, 256> parts;
  const Index length = op.values.size();
  const Index count = std::min(ceil_div(length, kTaskValues), std::ssize(parts));
  pool.for_each(count, [&](Index part) {
    const Range range = piece_of({0, length}, part, count, kBlock);
    parts[part] = HWY_DYNAMIC_DISPATCH(reduce_sum)(
        op.summand, ConstFloats(op.values.get<float>() + range.begin, range.size()));
  });
  *op.total += std::accumulate(parts.begin(), parts.begin() + count, 0.0);
}

}  // namespace lockstep::ops::cpu
#endif
