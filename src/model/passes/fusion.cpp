#include "src/model/passes/fusion.h"

#include <utility>

#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

class Fusion {
 public:
  explicit Fusion(Graph& graph) : graph_(graph), readers_(graph.output() + 1) {
    for (const Node& node : graph.nodes) {
      ++readers_[node.input];
      if (node.residual) ++readers_[*node.residual];
    }
  }

  // Fuses a residual add into the epilogue of the batch norm before it.
  void add_into_batchnorm(Node& add) const {
    Node* norm = sole_producer(add.input);
    if (!add.is(LayerKind::kPointwise) || !add.residual || norm == nullptr ||
        !norm->is(LayerKind::kBatchNorm) || norm->residual || norm->epilogue.activates())
      return;
    norm->residual = std::exchange(add.residual, std::nullopt);
    empty_out(add);
  }

  void activation_into_producer(Node& activation) const {
    Node* producer = sole_producer(activation.input);
    if (!activation.is(LayerKind::kPointwise) || activation.residual ||
        activation.epilogue.bias != nullptr || producer == nullptr || !takes_activation(*producer))
      return;
    producer->epilogue.activation = activation.epilogue.activation;
    empty_out(activation);
  }

  // A maximum commutes with a bias and a monotonic activation, so a max pool applies them to fewer
  // values, with the same result.
  void epilogue_past_max_pool(Node& pool) const {
    Node* product = sole_producer(pool.input);
    if (!pool.is(LayerKind::kMaxPool) || product == nullptr || !product->is(LayerKind::kProduct) ||
        !is_monotonic(product->epilogue.activation))
      return;
    // With two axes, the units of a dense layer would be the pixels of a line.
    if (product->traits().output.back() == pool.traits().window.channels)
      pool.epilogue = std::exchange(product->epilogue, {});
  }

  // Fuses a residual add into the next layer norm. The sum is still stored, for other readers.
  void add_into_layer_norm(size_t norm) const {
    if (!graph_.nodes[norm].is(LayerKind::kLayerNorm)) return;
    for (size_t i = norm; i-- > 0 && graph_.nodes[i + 1].input == i + 1;) {
      Node& before = graph_.nodes[i];
      if (before.is(LayerKind::kView)) continue;
      if (before.is(LayerKind::kPointwise) && before.residual && !before.epilogue.activates())
        before.done_by = norm;
      return;
    }
  }

 private:
  static bool takes_activation(const Node& node) {
    return !node.epilogue.activates() && !node.is(LayerKind::kOther) &&
           !node.is(LayerKind::kLayerNorm);
  }

  static void empty_out(Node& node) {
    node.layer = make_view(node.layer->output_shape());
    node.epilogue = {};
  }

  // The node that computes a value, if only one node reads it and its shape stays as it is.
  Node* sole_producer(ValueId value) const {
    while (value > 0 && readers_[value] == 1) {
      Node& node = graph_.nodes[value - 1];
      if (!node.is(LayerKind::kView)) return &node;
      if (graph_.shape_of(node.input) != graph_.shape_of(value)) break;
      value = node.input;
    }
    return nullptr;
  }

  Graph& graph_;
  std::vector<int> readers_;  // How many nodes read each value.
};

}  // namespace

void fuse(Graph& graph) {
  const Fusion fusion(graph);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    fusion.add_into_batchnorm(graph.nodes[i]);
    fusion.activation_into_producer(graph.nodes[i]);
    fusion.epilogue_past_max_pool(graph.nodes[i]);
    fusion.add_into_layer_norm(i);
  }
}

void fuse_output_with_loss(Graph& graph) {
  Node& last = graph.nodes[graph.output() - 1];
  if (last.is_dense() && !last.epilogue.activates() &&
      graph.shape_of(last.input).back() == last.traits().window.channels)
    last.done_by = graph.output();
}

}  // namespace lockstep
