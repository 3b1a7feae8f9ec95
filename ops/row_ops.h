#pragma once

#include "ops/layer_ops.h"

// Ops on the rows of tables and on trees of them. Index arrays are on the device.
namespace lockstep::ops {

// out[i] = table[ids[i]]
struct GatherRows {
  ConstFloats table;
  ConstIndices ids;
  Floats out;
  Index width = 0;

  constexpr Extent extent() const { return {std::ssize(ids), width}; }
};

// Group g adds the rows that members[starts[g] .. starts[g + 1]) name, in that order, to row
// targets[g] of `out`. With no targets it replaces row g.
struct SumRows {
  ConstFloats source;
  ConstIndices starts;
  ConstIndices members;
  ConstIndices targets;
  Floats out;
  Index width = 0;

  constexpr Extent extent() const { return {std::ssize(starts) - 1, width}; }
};

struct ScaleRows {
  Floats values;
  ConstFloats factors;
  Index width = 0;

  constexpr Extent extent() const { return {std::ssize(factors), width}; }
};

// Shrinks each column whose norm exceeds `limit`, in matrices of [depth, columns] that begin at
// `stride` times each id, or with no ids in all of them.
struct LimitColumns {
  Floats weights;
  ConstIndices ids;
  Index stride = 0;
  Index depth = 0;
  Index columns = 0;
  float limit = 0;

  constexpr Extent extent() const {
    return {ids.empty() ? std::ssize(weights) / stride : std::ssize(ids), columns, depth};
  }
};

// Consecutive visits of samples to one node of a softmax tree.
struct NodeGroup {
  Index node;
  Index slot;  // The node's row in the gradient.
  Index children;
  Range visits;
};

constexpr float kNoChildLogit = -1e30F;

// One matrix product for each group. A node is [inputs + 1, branching]: weights, then biases.
struct NodeProducts {
  enum class Kind {
    kLogits,         // out[visit] = x[visit] * weights + biases, or kNoChildLogit
    kInputGradient,  // out[visit] = slopes[visit] * weights'
    kNodeGradient,   // out[slot] += [x 1]' * slopes, over the group
  };
  Kind kind = Kind::kLogits;
  std::span<const NodeGroup> groups;
  ConstIndices group_of_visit;
  ConstFloats nodes;
  ConstFloats x;
  ConstFloats slopes;
  Floats out;
  Index inputs = 0;
  Index branching = 0;
};

// A row's loss under a mixture of trees: -log sum(softmax(gate) * exp(-its losses in each tree)).
struct MixPaths {
  ConstFloats visit_losses;
  ConstIndices visits;  // [rows, trees, levels]; a row with no label starts with -1.
  ConstFloats gate;     // [rows, trees]; empty for one tree.
  Floats losses;
  Floats shares;         // Of each visit's tree in its row's probability. Empty with no gate.
  Floats gate_gradient;  // Times gradient_scale. Likewise.
  Index trees = 1;
  Index levels = 0;
  float gradient_scale = 1;

  constexpr Extent extent() const { return {std::ssize(losses), 1, 8 * trees * levels}; }
};

// One time step of an LSTM. Gates are input, forget, candidate and output, each `units` wide.
// `along` and `outputs` have a row for each sample and time; the others one for each sample.
struct LstmStep {
  bool backward = false;
  Floats
      gates;  // Comes with the recurrent product. Then the gates; backward, their inputs' gradient.
  Floats along;  // The inputs' product. Backward, it gets that gradient too.
  ConstFloats bias;
  ConstFloats cell_before;
  Floats cell;
  Floats hidden;         // Backward: its gradient from the next step.
  Floats cell_gradient;  // From the next step, and for the one before.
  Floats outputs;        // Backward: their gradient. Empty if this step gives none.
  Index units = 0;
  Index along_step = 0;  // Values from one sample to the next.
  Index output_step = 0;

  constexpr Extent extent() const { return {std::ssize(cell) / units, units, 16}; }
};

// The stages of batch normalisation between its column sums. Vectors have a value for each column.
struct BatchNorm {
  enum class Stage {
    kNormalize,  // out = activation(gain * normal + bias)
    kBackward,   // out = the gradient of x, from that of the output in `out`
    kMoments,    // out = [2, columns]: the mean, and one over the deviation
    kReport,     // out[0] += the sum of x - running mean; out[1] += that of its square
    kTrack,      // Moves the running statistics in `out` towards the reports summed in `sums`.
  };
  Stage stage = Stage::kNormalize;
  ConstFloats x;
  ConstFloats sums;  // [2, columns]: of x and of its squared deviations, over `count` rows.
  ConstFloats moments;
  ConstFloats gain;
  ConstFloats bias;
  ConstFloats running;  // [2, columns]: mean and variance.
  // [2, columns]: of the gradient, and of it times the normal. Empty if `sums` are constants.
  ConstFloats gradient_sums;
  Floats out;
  Index columns = 0;
  float count = 1;
  float epsilon = 0;
  float momentum = 0;
  Activation activation = Activation::kIdentity;

  constexpr Extent extent() const {
    return {stage >= Stage::kMoments ? 1 : std::ssize(x) / columns, columns};
  }
};

}  // namespace lockstep::ops
