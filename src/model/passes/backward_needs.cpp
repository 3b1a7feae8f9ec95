#include "src/model/passes/backward_needs.h"

#include <set>

namespace lockstep {

std::vector<bool> find_gradients(const Graph& graph, bool of_input) {
  std::vector<bool> needed{of_input};
  for (const Node& node : graph.nodes) {
    needed.push_back(std::ranges::any_of(node.layer->parameters(), &Parameter::is_trained) ||
                     needed[node.input] || needed[node.residual.value_or(node.input)]);
  }
  return needed;
}

// A product reads its input only for the gradient of its weight or its adapter.
SavedTensors::SavedTensors(const Node& node)
    : input(node.traits().keeps_input &&
            (node.traits().weight == nullptr || node.traits().has_adapter ||
             node.traits().weight->is_trained())),
      output(node.traits().keeps_output ||
             (node.epilogue.activates() && is_monotonic(node.epilogue.activation))),
      pre_activation(!is_monotonic(node.epilogue.activation)) {}

std::vector<size_t> nodes_to_recompute(const Graph& graph, const std::vector<bool>& gradients,
                                       Block block) {
  const ValueId kept = graph.behind_views(block.end);
  std::set<ValueId> wanted;
  std::vector<size_t> nodes;
  for (size_t i = block.end; i-- > block.begin;) {
    const Node& node = graph.nodes[i];
    if (node.is(LayerKind::kView)) continue;
    const SavedTensors saved(node);
    const bool goes_back = gradients[i + 1];
    if (goes_back && saved.output) wanted.insert(i + 1);
    const bool runs = (wanted.contains(i + 1) && i + 1 != kept) ||
                      (goes_back && (saved.pre_activation || !node.traits().scratch.empty()));
    if (runs || (goes_back && saved.input)) wanted.insert(graph.behind_views(node.input));
    if (runs && node.residual) wanted.insert(graph.behind_views(*node.residual));
    if (runs) nodes.push_back(i);
  }
  std::ranges::reverse(nodes);
  return nodes;
}

std::vector<Block> recomputable_blocks(const Graph& graph) {
  const std::vector<bool> gradients = find_gradients(graph);
  std::vector<Block> blocks = graph.blocks;
  std::erase_if(blocks,
                [&](Block block) { return nodes_to_recompute(graph, gradients, block).empty(); });
  return blocks;
}

}  // namespace lockstep
