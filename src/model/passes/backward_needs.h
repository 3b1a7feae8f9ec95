#pragma once

#include "src/model/graph.h"

// What the backward pass needs of the forward pass.
namespace lockstep {

// Indexed by ValueId: whether the value depends on a parameter that is trained, or with `of_input`
// on the model's input. A node has a backward pass if its output needs a gradient.
std::vector<bool> find_gradients(const Graph& graph, bool of_input = false);

// What a node's backward pass reads, beside its scratch.
struct SavedTensors {
  explicit SavedTensors(const Node& node);

  bool input;
  bool output;
  bool pre_activation;
};

// The nodes of a block that must run again, in order, if its backward pass is to find nothing kept
// but the block's input and output. The last product of a transformer's block is not among them.
std::vector<size_t> nodes_to_recompute(const Graph& graph, const std::vector<bool>& gradients,
                                       Block block);

// The graph's blocks that have such nodes.
std::vector<Block> recomputable_blocks(const Graph& graph);

}  // namespace lockstep
