// Activations, dropout, column sums and optimizer updates.
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

#include "ops/math/layers.inl"
#include "ops/math/update.inl"

// Ops come by value, so that the compiler knows that no store changes them.
template <class RowOp>
HWY_INLINE void apply_to(const RowOp op, Range rows, Range columns) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    for_lanes(columns, [&](auto at) HWY_ATTR { apply(op, row, at); });
  }
}

void activate(const Activate& op, Range rows) { apply_to(op, rows, {0, op.columns}); }
void drop_out(const Dropout& op, Range rows) { apply_to(op, rows, {0, op.columns}); }
void activate_backward(const ActivateBackward& op, Range values) { apply_to(op, {0, 1}, values); }

void sum_columns(const ColumnSums op, Range columns) {
  if (!op.accumulate) std::fill_n(&op.sums[columns.begin], columns.size(), 0.0F);
  for (size_t start = 0; start < op.matrix.size(); start += op.sums.size()) {
    for_lanes(columns, [&](auto at) HWY_ATTR {
      at.store(op.sums.data(), at.load(op.sums.data()) + at.load(&op.matrix[start]));
    });
  }
}

template <class Rule>
HWY_INLINE void update_with(const Rule op, Range values) {
  const float factor = gradient_factor(op);
  for_lanes(values, [&](auto at) HWY_ATTR { update(op, factor, at); });
}

void update_values(const Update& op, Range values) { update_with(op, values); }
void cast_ballots(const Ballot& op, Range values) { update_with(op, values); }

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(activate);
HWY_EXPORT(drop_out);
HWY_EXPORT(activate_backward);
HWY_EXPORT(sum_columns);
HWY_EXPORT(update_values);
HWY_EXPORT(cast_ballots);
HWY_EXPORT(target_name);

void run(ThreadPool& pool, const Activate& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(activate), op, std::ssize(op.out) / op.columns,
            ceil_div(kTaskValues, op.columns));
}

void run(ThreadPool& pool, const Dropout& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(drop_out), op, std::ssize(op.out) / op.columns,
            ceil_div(kTaskValues, op.columns));
}

void run(ThreadPool& pool, const ActivateBackward& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(activate_backward), op, std::ssize(op.gradient));
}

void run(ThreadPool& pool, const ColumnSums& op) {
  constexpr Index kTaskColumns = 512;
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(sum_columns), op, std::ssize(op.sums), kTaskColumns);
}

void run(ThreadPool& pool, const Update& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(update_values), op, std::ssize(op.weights));
}

void run(ThreadPool& pool, const Ballot& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(cast_ballots), op, std::ssize(op.gradient));
}

std::string vector_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace lockstep::ops::cpu
#endif
