// Row ops and optimizer updates.
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

#include "ops/math/all.inl"

// Ops come by value, so that the compiler knows that no store changes them.
template <RowOp Chosen>
HWY_NOINLINE HWY_FLATTEN void apply_to(const Chosen op, Range rows, Range columns) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    if constexpr (std::is_same_v<Chosen, Pointwise>) {
      prefetch_later_row(op.in, row, columns);
      prefetch_later_row(op.out, row, columns);
      prefetch_later_row(op.epilogue.residual, row, columns);
      prefetch_later_row(op.epilogue.pre_activation, row, columns);
    }
    const auto row_info = place_of(op, row);
    for_lanes(columns, [&](auto at) HWY_ATTR { apply(op, row_info, at); });
  }
}

template <size_t kKind = 0>
HWY_INLINE void apply_if_kind(const Op& op, Range rows, Range columns) {
  if constexpr (RowOp<std::variant_alternative_t<kKind, Op>>) {
    if (op.index() == kKind) return apply_to(std::get<kKind>(op), rows, columns);
  }
  if constexpr (kKind + 1 < std::variant_size_v<Op>) apply_if_kind<kKind + 1>(op, rows, columns);
}

void apply_tile(const Op& op, Range rows, Range columns) { apply_if_kind(op, rows, columns); }

template <class Rule>
HWY_INLINE void update_with(const Rule op, Range values) {
  const GradientFactors factors = factors_of(op);
  const Index width = op.gradient.size() / op.rows();
  for (Index row = values.begin / width; row * width < values.end; ++row) {
    const Range inside{std::max<Index>(0, values.begin - row * width),
                       std::min(width, values.end - row * width)};
    for_lanes(inside, [&](auto at) HWY_ATTR { update(op, factors, row, width, at); });
  }
}

void update_values(const Update& op, Range values) { update_with(op, values); }
void momentum_directions(const MomentumDirection& op, Range values) { update_with(op, values); }

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(apply_tile);

HWY_EXPORT(update_values);
HWY_EXPORT(momentum_directions);
HWY_EXPORT(target_name);

void run_rows(ThreadPool& pool, const Op& op, Extent extent) {
  if (extent.columns == 0 || extent.rows == 0) return;
  const Index tile_size = round_up(ceil_div(kTaskValues, extent.cost), 64);
  const Index across = ceil_div(extent.columns, tile_size);
  const Index down = ceil_div(extent.rows, ceil_div(tile_size, extent.columns));
  const auto kernel = HWY_DYNAMIC_DISPATCH(apply_tile);
  pool.for_each(down * across, [&](Index tile) {
    kernel(op, piece_of({0, extent.rows}, tile / across, down),
           piece_of({0, extent.columns}, tile % across, across, 16));
  });
}

void run(ThreadPool& pool, const Update& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(update_values), op, op.gradient.size());
}

void run(ThreadPool& pool, const MomentumDirection& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(momentum_directions), op, op.gradient.size());
}

std::string vector_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace lockstep::ops::cpu
#endif
