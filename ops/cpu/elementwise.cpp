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

void update_values(const Update op, Range values) {
  const float factor = gradient_factor(op);
  for_lanes(values, [&](auto at) HWY_ATTR { update(op, factor, at); });
}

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
HWY_EXPORT(target_name);

void run(ThreadPool& pool, const Activate& op) {
  pool.for_tiles(std::ssize(op.out) / op.columns, ceil_div(kTaskValues, op.columns),
                 [&](Range rows) {
                   HWY_DYNAMIC_DISPATCH(activate)
                   (op, rows);
                 });
}

void run(ThreadPool& pool, const Dropout& op) {
  pool.for_tiles(std::ssize(op.out) / op.columns, ceil_div(kTaskValues, op.columns),
                 [&](Range rows) {
                   HWY_DYNAMIC_DISPATCH(drop_out)
                   (op, rows);
                 });
}

void run(ThreadPool& pool, const ActivateBackward& op) {
  pool.for_tiles(std::ssize(op.gradient), kTaskValues, [&](Range values) {
    HWY_DYNAMIC_DISPATCH(activate_backward)(op, values);
  });
}

void run(ThreadPool& pool, const ColumnSums& op) {
  constexpr Index kTaskColumns = 512;
  pool.for_tiles(std::ssize(op.sums), kTaskColumns, [&](Range columns) {
    HWY_DYNAMIC_DISPATCH(sum_columns)(op, columns);
  });
}

void run(ThreadPool& pool, const Update& op) {
  pool.for_tiles(std::ssize(op.weights), kTaskValues, [&](Range values) {
    HWY_DYNAMIC_DISPATCH(update_values)(op, values);
  });
}

std::string vector_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace lockstep::ops::cpu
#endif
