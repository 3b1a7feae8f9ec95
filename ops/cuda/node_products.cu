// The products of a softmax tree. Most groups have one or two visits, which would leave a tiled
// product idle, so each thread works out one result.
#include "ops/cuda/launch.cuh"

namespace lockstep::ops::cuda {
namespace {

LOCKSTEP_LANES float dot(const float* a, Index a_step, const float* b, Index b_step, Index count) {
  float sum = 0;
  for (Index i = 0; i < count; ++i) sum = fmaf(a[i * a_step], b[i * b_step], sum);
  return sum;
}

LOCKSTEP_KERNEL multiply_visits(const NodeProducts op) {
  const bool logits = op.kind == NodeProducts::Kind::kLogits;
  const Index width = logits ? op.branching : op.inputs;
  for_each_item(std::ssize(op.group_of_visit) * width, [&](Index i) {
    const Index visit = i / width;
    const Index column = i - visit * width;
    const NodeGroup& group = op.groups[op.group_of_visit[visit]];
    const float* node = op.nodes.get<float>(group.node);
    if (!logits) {
      op.out.get<float>()[i] =
          dot(op.grad_logits.get<float>(visit), 1, node + column * op.branching, 1, op.branching);
    } else if (column < group.children) {
      op.out.get<float>()[i] =
          node[op.inputs * op.branching + column] +
          dot(op.x.get<float>(visit), 1, node + column, op.branching, op.inputs);
    } else {
      op.out.get<float>()[i] = kNoChildLogit;
    }
  });
}

LOCKSTEP_KERNEL multiply_groups(const NodeProducts op) {
  const Index size = (op.inputs + 1) * op.branching;
  for_each_item(std::ssize(op.groups) * size, [&](Index i) {
    const NodeGroup& group = op.groups[i / size];
    const Index input = i % size / op.branching;
    const float* grad_logits = op.grad_logits.get<float>(group.visits.begin) + i % op.branching;
    float sum = 0;
    for (Index visit = 0; visit < group.visits.size(); ++visit) {
      const float x = input < op.inputs ? op.x.get<float>(group.visits.begin + visit)[input] : 1;
      sum = fmaf(x, grad_logits[visit * op.branching], sum);
    }
    op.out.get<float>(group.slot)[i % size] += sum;
  });
}

}  // namespace

void run(const Queue& queue, const NodeProducts& op) {
  if (op.kind == NodeProducts::Kind::kNodeGradient) {
    launch(queue, "the node gradient kernel", multiply_groups,
           blocks_for(std::ssize(op.groups) * (op.inputs + 1) * op.branching), op);
  } else {
    launch(queue, "the node kernel", multiply_visits, blocks_for(op.out.size()), op);
  }
}

}  // namespace lockstep::ops::cuda
