#pragma once

#include <optional>

#include "src/model/layer.h"
#include "src/model/spec.h"

namespace lockstep {

// Value 0 is the model's input, and value i + 1 is the output of node i.
using ValueId = size_t;

struct Node {
  std::string name;            // residual_2/dense_1
  std::string canonical_spec;  // dense(10, bias=true). Empty for a part that the table leaves out.
  std::unique_ptr<Layer> layer;
  ValueId input = 0;
  std::optional<ValueId> residual;  // Added in the epilogue, before its activation.
  LayerEpilogue epilogue;
  // The node that it is fused into: for a residual add the next layer norm, with only views between
  // the two, and for the output layer the loss.
  std::optional<size_t> done_by;

  std::string_view word() const {
    return std::string_view(canonical_spec).substr(0, canonical_spec.find('('));
  }
  const LayerTraits& traits() const { return layer->traits(); }
  bool is(LayerKind kind) const { return traits().kind == kind; }
  bool is_dense() const { return is(LayerKind::kProduct) && traits().reach == Reach::kRow; }
};

// Consecutive nodes with one input and one output: an outermost `residual`, or one turn of a
// `repeat` that holds no other block.
struct Block {
  size_t begin = 0;
  size_t end = 0;
};

// A model's layers, in the order in which they run. A loss may follow the one that gives the
// output.
struct Graph {
  Shape input;
  std::vector<Node> nodes;
  std::string canonical_spec;  // The model's text, with every default written out.
  std::vector<Block> blocks;

  bool has_loss() const { return !nodes.empty() && nodes.back().is(LayerKind::kLoss); }
  ValueId output() const { return nodes.size() - (has_loss() ? 1 : 0); }
  // The value whose memory this one is a view of, or else itself.
  ValueId behind_views(ValueId value) const {
    while (value > 0 && nodes[value - 1].is(LayerKind::kView)) value = nodes[value - 1].input;
    return value;
  }
  // The last node that has weights, or shares them. The graph must have one.
  const Node& last_weighted() const {
    return *std::find_if(nodes.rbegin(), nodes.rend(), [](const Node& node) {
      return node.is(LayerKind::kProduct) || !node.layer->parameters().empty();
    });
  }
  const Shape& shape_of(ValueId value) const {
    return value == 0 ? input : nodes[value - 1].layer->output_shape();
  }
};

// Infers shapes, and refuses a layer that does not fit. `outputs` replaces that word in the text,
// `counts` are a vocabulary's token counts, and `prefix` goes before each layer's name.
Graph build_graph(std::string_view text, const Shape& input, Index outputs,
                  ConstIndices counts = {}, const std::string& prefix = "");

}  // namespace lockstep
