// For each token, this tracks the first element of each tensor that depends on that token or a
// later one. Elements are counted in row-major order, so a reshape changes nothing, and each
// layer's Reach says how far back the dependence spreads.
#include "src/model/passes/causality.h"

namespace lockstep {
namespace {

// The first output pixel whose window holds this input pixel or a later one.
Index first_pixel_reading(const ops::Window& window, Index pixel) {
  const Index y = pixel / window.across.in;
  const Index line = window.down.outputs_of(y).begin;
  if (line >= window.down.out) return window.pixels_out();
  if (window.down.inputs_of(line).end > y + 1) return line * window.across.out;
  const Index x = window.across.outputs_of(pixel % window.across.in).begin;
  return line * window.across.out + std::min(x, window.across.out);
}

// The first element of a layer's output that reads this element of its input or a later one.
Index first_reader(const LayerTraits& traits, const Shape& input, Index element) {
  if (element >= size_of(input)) return size_of(traits.output);
  const Index width = traits.output.back();
  switch (traits.reach) {
    case Reach::kElement: return element;
    // The row length is not input.back(): to a convolution, a 2-D image has one channel.
    case Reach::kRow: return element / (size_of(input) / (size_of(traits.output) / width)) * width;
    case Reach::kWindow:
      return first_pixel_reading(traits.window, element / traits.window.channels) * width;
    case Reach::kSample: break;
  }
  return 0;
}

// Whether a token reaches an element that belongs to an earlier position, with the elements shared
// evenly among the positions.
bool reaches_back(Index token, Index tokens, Index element, Index elements) {
  return static_cast<long double>(element) * tokens < static_cast<long double>(token) * elements;
}

}  // namespace

Leaks find_leaks(const Graph& graph) {
  const Index tokens = graph.input.front();
  const auto size_of_value = [&](ValueId value) { return size_of(graph.shape_of(value)); };
  std::vector<Index> first(graph.output() + 1);
  Leaks leaks;
  for (Index token = 1; token < tokens && leaks.values.empty(); ++token) {
    first[0] = token;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      const Node& node = graph.nodes[i];
      first[i + 1] = first_reader(node.traits(), graph.shape_of(node.input), first[node.input]);
      if (node.residual) first[i + 1] = std::min(first[i + 1], first[*node.residual]);
      // Batch statistics leak the token to earlier rows.
      if (leaks.statistics.empty() && node.is(LayerKind::kBatchNorm) &&
          first[node.input] < size_of_value(node.input) &&
          size_of_value(i + 1) > node.traits().output.back())
        leaks.statistics = node.name;
    }
    const auto leaks_in = [&](ValueId value) {
      return reaches_back(token, tokens, first[value], size_of_value(value));
    };
    for (ValueId value = graph.output(); leaks_in(value);) {
      const Node& node = graph.nodes[value - 1];
      leaks.values = node.name;
      value = node.residual && leaks_in(*node.residual) ? *node.residual : node.input;
    }
  }
  return leaks;
}

}  // namespace lockstep
