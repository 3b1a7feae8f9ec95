// The elementwise ops.
#include "ops/cuda/variants.cuh"

namespace lockstep::ops::cuda {
namespace {

template <class Chosen>
Extent spread_of(const Chosen& op) {
  return op.extent();
}

template <class Math, class Chosen, class At>
LOCKSTEP_LANES void apply_to_row(const Chosen& op, Index row, At at) {
  Math::apply_at(op, row, at);
}

// The identity has nothing to do. With its branch gone, both operands are loaded together.
template <class Math, class At>
LOCKSTEP_LANES void apply_to_row(const ActivationBackward& op, Index row, At at) {
  if (op.kind != Activation::kIdentity) Math::apply_at(op, row, at);
}

// Each head gets threads of its own. A loop over the heads would leave most of the GPU idle.
Extent spread_of(const Rotary& op) { return {op.values.rows * op.heads(), op.extent().columns}; }

template <class Math, class At>
LOCKSTEP_LANES void apply_to_row(const Rotary& op, Index number, At at) {
  Rotary head = op;
  head.values.data = op.values.address(0, number % op.heads() * op.angles.columns);
  head.values.columns = op.angles.columns;
  Math::apply_at(head, number / op.heads(), at);
}

template <class Chosen, class Variant>
LOCKSTEP_KERNEL apply_to_rows(Chosen op, Extent extent) {
  Variant::fix_types(op);
  for_own_item(threads_over<Variant>(extent), [&](Index thread) {
    visit_vectors<Variant>(extent, thread, [&](Index row, auto at) {
      apply_to_row<MathOf<Variant::kCount>>(op, row, at);
    });
  });
}

template <class Chosen>
void launch_rows(const Queue& queue, const Chosen& op) {
  if constexpr (RowOp<Chosen>) {
    const Extent extent = spread_of(op);
    with_variant(op, extent.columns, [&]<class Variant>(Variant /*variant*/) {
      launch(queue, "a row kernel", apply_to_rows<Chosen, Variant>,
             grid_of_teams(threads_over<Variant>(extent)), op, extent);
    });
  }
}

}  // namespace

void run_rows(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_rows(queue, chosen); }, op);
}

}  // namespace lockstep::ops::cuda
