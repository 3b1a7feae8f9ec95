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

#include "ops/math/layers.inl"
#include "ops/math/whole_rows.inl"

// Ops come by value, so that the compiler knows that no store changes them.
template <WholeRowOp Chosen>
HWY_NOINLINE void apply_to(const Chosen op, Range rows) {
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
void sum_columns(const ColumnSums op, Range rows, Range columns, float* sums) {
  constexpr Index kTogether = 8;
  if (!op.accumulate) std::fill_n(sums + columns.begin, columns.size(), 0.0F);
  for (Index first = rows.begin; first < rows.end; first += kTogether) {
    const Index end = std::min(first + kTogether, rows.end);
    for_lanes(columns, [&](auto at) HWY_ATTR {
      Real sum;
      for (Index row = first; row < end; ++row) sum = sum + term(op, row, at);
      at.store(sums, at.load(sums) + sum);
    });
  }
}

double add_up(Summand summand, ConstFloats values) {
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
HWY_EXPORT(add_up);

}  // namespace

void run_whole_rows(ThreadPool& pool, const Op& op, Extent extent) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(apply_to_rows), op, extent.rows,
            ceil_div(kTaskValues, extent.columns));
}

void run(ThreadPool& pool, const ColumnSums& op) {
  constexpr Index kTaskColumns = 512;
  constexpr Index kBandRows = 1024;
  const Index columns = std::ssize(op.sums);
  const Index rows = std::ssize(op.matrix) / columns;
  const Index strips = ceil_div(columns, kTaskColumns);
  const Index bands = std::clamp<Index>(rows / kBandRows, 1, kBandRows);
  thread_local Scratch room;
  const Floats sums = bands == 1 ? op.sums : room.take(bands * columns);
  ColumnSums of_band = op;
  of_band.accumulate = op.accumulate && bands == 1;
  pool.for_each(bands * strips, [&](Index tile) {
    HWY_DYNAMIC_DISPATCH(sum_columns)
    (of_band, piece_of({0, rows}, tile / strips, bands),
     piece_of({0, columns}, tile % strips, strips, 16), &sums[tile / strips * columns]);
  });
  if (bands > 1) run(pool, ColumnSums{sums, op.sums, op.accumulate});
}

void run(ThreadPool& pool, const AddUp& op) {
  std::array<double, 256> parts;
  const Index length = std::ssize(op.values);
  const Index count = std::min(ceil_div(length, kTaskValues), std::ssize(parts));
  pool.for_each(count, [&](Index part) {
    const Range range = piece_of({0, length}, part, count, kBlock);
    parts[part] = HWY_DYNAMIC_DISPATCH(add_up)(op.summand, slice(op.values, range));
  });
  *op.total += std::accumulate(parts.begin(), parts.begin() + count, 0.0);
}

}  // namespace lockstep::ops::cpu
#endif
