#pragma once

#include "ops/layer_ops.h"

// Ops on the rows of tables and on trees of them. Index arrays are on the device.
namespace lockstep::ops {

// out[i] = table[ids[i]]
struct GatherRows {
  ConstTensor table;
  ConstIndices ids;
  Tensor out;

  constexpr Extent extent() const { return {std::ssize(ids), out.columns}; }
};

// A segment sum. Group g adds the source rows members[starts[g] .. starts[g + 1]), in that order,
// to row targets[g] of `out`. With no targets it overwrites row g.
struct SumRows {
  ConstTensor source;
  ConstIndices starts;
  ConstIndices members;
  ConstIndices targets;
  Tensor out;

  constexpr Extent extent() const { return {std::ssize(starts) - 1, out.columns}; }
};

struct ScaleRows {
  Tensor values;
  ConstTensor factors;

  constexpr Extent extent() const { return values.extent(); }
};

// A max-norm constraint. Each row of `weights` begins with a (depth, columns) matrix, whose columns
// shrink to a norm of at most `limit`. If there are `ids`, only those rows are touched.
struct LimitColumns {
  Tensor weights;
  ConstIndices ids;
  Index depth = 0;
  Index columns = 0;
  float limit = 0;
  Tensor working;  // Receives a 16-bit copy of the new weights. May be empty.

  constexpr Extent extent() const {
    return {ids.empty() ? weights.rows : std::ssize(ids), columns, depth};
  }
};

// The visits to one node of a softmax tree. A visit is one row passing one node towards its label.
struct NodeGroup {
  Index node;
  Index slot;  // The node's row in the gradient.
  Index children;
  Range visits;
};

constexpr float kNoChildLogit = -1e30F;

// One fp32 product for each group. A node is a row of its table, and holds
// (inputs + 1, branching): weights, then biases.
struct NodeProducts {
  enum class Kind {
    kLogits,         // out[visit] = x[visit] * weights + biases, or kNoChildLogit
    kInputGradient,  // out[visit] = grad_logits[visit] * weights'
    kNodeGradient,   // out[slot] += [x 1]' * grad_logits, over the group
  };
  Kind kind = Kind::kLogits;
  std::span<const NodeGroup> groups;
  ConstIndices group_of_visit;
  ConstTensor nodes;
  ConstTensor x;
  ConstTensor grad_logits;
  Tensor out;
  Index inputs = 0;
  Index branching = 0;
};

// A row's loss under a mixture of trees: -log sum(softmax(gate) * exp(-its losses in each tree)).
struct MixPaths {
  ConstTensor visit_losses;
  ConstIndices visits;  // [rows, trees, levels]; a row with no label starts with -1.
  ConstTensor gate;     // [rows, trees]; empty for one tree.
  Tensor losses;
  Tensor shares;         // For each visit, its tree's share of the row's probability.
  Tensor gate_gradient;  // Times gradient_scale. Empty unless a gate is being trained.
  Index trees = 1;
  Index levels = 0;
  float gradient_scale = 1;

  constexpr Extent extent() const { return {losses.size(), 1, 8 * trees * levels}; }
};

}  // namespace lockstep::ops
