// The elementwise ops.
#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {
namespace {

using Real = Reals<kHalfLanes>;
using Word = Words<kHalfLanes>;
#include "ops/math/all.inl"

template <class Chosen>
LOCKSTEP_KERNEL apply_to_rows(const Chosen op, Extent extent) {
  for_each_element<kHalfLanes>(extent,
                               [&](Index row, auto at) { apply(op, place_of(op, row), at); });
}

template <class Chosen>
void launch_rows(const Queue& queue, const Chosen& op) {
  if constexpr (RowOp<Chosen>) {
    launch(queue, "a row kernel", apply_to_rows<Chosen>, grid_over<kHalfLanes>(op.extent()), op,
           op.extent());
  }
}

}  // namespace

void run_rows(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_rows(queue, chosen); }, op);
}

}  // namespace lockstep::ops::cuda
