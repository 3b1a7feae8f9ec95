// The optimizers. Nearly all that they move is fp32.
#include "ops/cuda/variants.cuh"

namespace lockstep::ops::cuda {
namespace {

template <class Rule, class Variant>
LOCKSTEP_KERNEL update_values(Rule op, Extent extent) {
  Variant::fix_types(op);
  const GradientFactors factors = factors_of(op);
  for_each_vector<Variant>(extent, [&](Index row, auto at) {
    MathOf<Variant::kCount>::update_at(op, factors, row, extent.columns, at);
  });
}

template <class Rule>
void launch_update(const Queue& queue, const Rule& op) {
  const Extent extent{op.rows(), op.gradient.size() / op.rows()};
  with_variant(op, extent.columns, [&]<class Variant>(Variant /*variant*/) {
    launch(queue, "the update kernel", update_values<Rule, Variant>,
           blocks_for(threads_over<Variant>(extent)), op, extent);
  });
}

}  // namespace

void run(const Queue& queue, const Update& op) { launch_update(queue, op); }
void run(const Queue& queue, const MomentumDirection& op) { launch_update(queue, op); }

}  // namespace lockstep::ops::cuda
