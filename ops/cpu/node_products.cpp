#include "ops/cpu/kernels.h"

namespace lockstep::ops::cpu {
namespace {

void multiply_group(const NodeProducts& op, const NodeGroup& group) {
  const Range weights{0, op.inputs};
  const auto node_in = [&](const auto& table, Index row) {
    return table.row(row).with_columns(op.branching);
  };
  const ConstTensor x = op.x.row_range(group.visits);
  const ConstTensor grad_logits = op.grad_logits.row_range(group.visits);
  if (op.kind == NodeProducts::Kind::kNodeGradient) {
    const Tensor out = node_in(op.out, group.slot);
    run_here(Matmul{{x, true}, {grad_logits}, out.row_range(weights), true});
    return run_here(ColumnSums{grad_logits, out.row(op.inputs), true});
  }
  const ConstTensor node = node_in(op.nodes, group.node);
  const Tensor out = op.out.row_range(group.visits);
  if (op.kind == NodeProducts::Kind::kInputGradient)
    return run_here(Matmul{{grad_logits}, {node.row_range(weights), true}, out});
  for (Index visit = 0; visit < out.rows; ++visit) {
    float* row = out.get<float>(visit);
    std::fill(std::copy_n(node.get<float>(op.inputs), group.children, row), row + op.branching,
              kNoChildLogit);
  }
  run_here(Matmul{{x}, {node.row_range(weights)}, out, true});
}

}  // namespace

void run(ThreadPool& pool, const NodeProducts& op) {
  constexpr Index kTaskGroups = 4;
  pool.for_tiles(std::ssize(op.groups), kTaskGroups, [&](Range some) {
    for (const NodeGroup& group : slice(op.groups, some)) multiply_group(op, group);
  });
}

}  // namespace lockstep::ops::cpu
