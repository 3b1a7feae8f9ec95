// The optimizers. Nearly all that they move is fp32.
#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {
namespace {

using Real = Reals<kFloatLanes>;
#include "ops/math/update.inl"

template <class Rule>
LOCKSTEP_KERNEL update_values(const Rule op, Extent extent) {
  const GradientFactors factors = factors_of(op);
  for_each_element<kFloatLanes>(
      extent, [&](Index row, auto at) { update(op, factors, row, extent.columns, at); });
}

template <class Rule>
void launch_update(const Queue& queue, const Rule& op) {
  const Extent extent{op.rows(), op.gradient.size() / op.rows()};
  launch(queue, "the update kernel", update_values<Rule>, grid_over<kFloatLanes>(extent), op,
         extent);
}

}  // namespace

void run(const Queue& queue, const Update& op) { launch_update(queue, op); }
void run(const Queue& queue, const Ballot& op) { launch_update(queue, op); }

}  // namespace lockstep::ops::cuda
