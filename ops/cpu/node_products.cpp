#include "ops/cpu/kernels.h"

namespace lockstep::ops::cpu {
namespace {

void multiply_group(ThreadPool& alone, const NodeProducts& op, const NodeGroup& group) {
  const Index visits = group.visits.size();
  const Index weights = op.inputs * op.branching;
  const auto own = [&](auto values, Index width) {
    return values.subspan(group.visits.begin * width, visits * width);
  };
  if (op.kind == NodeProducts::Kind::kNodeGradient) {
    const Floats out =
        op.out.subspan(group.slot * (weights + op.branching), weights + op.branching);
    const ConstFloats slopes = own(op.slopes, op.branching);
    run(alone,
        Matmul{{own(op.x, op.inputs), true}, {slopes}, out, op.inputs, op.branching, visits, true});
    return run(alone, ColumnSums{slopes, out.subspan(weights), true});
  }
  const ConstFloats node =
      op.nodes.subspan(group.node * (weights + op.branching), weights + op.branching);
  if (op.kind == NodeProducts::Kind::kInputGradient) {
    return run(alone, Matmul{{own(op.slopes, op.branching)},
                             {node, true},
                             own(op.out, op.inputs),
                             visits,
                             op.inputs,
                             op.branching});
  }
  const Floats out = own(op.out, op.branching);
  for (Index visit = 0; visit < visits; ++visit) {
    float* row = &out[visit * op.branching];
    std::fill(std::copy_n(&node[weights], group.children, row), row + op.branching, kNoChildLogit);
  }
  run(alone, Matmul{{own(op.x, op.inputs)}, {node}, out, visits, op.branching, op.inputs, true});
}

}  // namespace

void run(ThreadPool& pool, const NodeProducts& op) {
  constexpr Index kTaskGroups = 4;
  pool.for_tiles(std::ssize(op.groups), kTaskGroups, [&](Range some) {
    ThreadPool alone(1);
    for (const NodeGroup& group : slice(op.groups, some)) multiply_group(alone, op, group);
  });
}

}  // namespace lockstep::ops::cpu
