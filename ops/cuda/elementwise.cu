// Activations, dropout and optimizer updates.
#include "ops/cuda/lanes.cuh"

namespace lockstep::ops::cuda {
namespace {

#include "ops/math/layers.inl"
#include "ops/math/update.inl"

template <class RowOp>
LOCKSTEP_KERNEL apply_to_rows(const RowOp op, Index rows, Index columns) {
  const Index across = quads_in(columns);
  for_each_item(rows * across, [&](Index quad) {
    const Index row = quad / across;
    apply(op, row, Quad{(quad - row * across) * kLanes, columns});
  });
}

template <class Rule>
LOCKSTEP_KERNEL update_values(const Rule op) {
  const float factor = gradient_factor(op);
  for_each_quad(std::ssize(op.gradient), [&](Quad at) { update(op, factor, at); });
}

template <class RowOp>
void launch_rows(const Queue& queue, const char* name, const RowOp& op, Index values,
                 Index columns) {
  const Index rows = values == 0 ? 0 : values / columns;
  launch(queue, name, apply_to_rows<RowOp>, blocks_for(rows * quads_in(columns)), op, rows,
         columns);
}

template <class Rule>
void launch_update(const Queue& queue, const Rule& op) {
  launch(queue, "the update kernel", update_values<Rule>,
         blocks_for(quads_in(std::ssize(op.gradient))), op);
}

}  // namespace

void run(const Queue& queue, const Activate& op) {
  launch_rows(queue, "the activation kernel", op, std::ssize(op.out), op.columns);
}

void run(const Queue& queue, const ActivateBackward& op) {
  launch_rows(queue, "the slope kernel", op, std::ssize(op.gradient), std::ssize(op.gradient));
}

void run(const Queue& queue, const Dropout& op) {
  launch_rows(queue, "the dropout kernel", op, std::ssize(op.out), op.columns);
}

void run(const Queue& queue, const Update& op) { launch_update(queue, op); }
void run(const Queue& queue, const Ballot& op) { launch_update(queue, op); }

}  // namespace lockstep::ops::cuda
