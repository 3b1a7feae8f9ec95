#pragma once

#include "src/model/graph.h"

// LoRA (Hu et al., arXiv 2106.09685): a frozen projection gains alpha / rank * x * A * B.
namespace lockstep {

struct AdapterSettings {
  Index rank = 0;  // 0: there are none.
  double alpha = 0;
  std::vector<std::string> layers;  // Patterns, as for freezing. Default: all inside blocks.

  double scale() const { return alpha / static_cast<double>(rank); }
  bool operator==(const AdapterSettings&) const = default;
};

// The projections that one product joins have their A side by side in one parameter.
struct Adapter {
  std::string weight;  // The names of three parameters.
  std::string a;
  std::string b;
  Range of_a;  // Columns.
  Range of_weight;
};

// With `as_one`, queries, keys and values share an adapter, as they do in GPT-2.
void add_adapters(Graph& graph, const AdapterSettings& settings, bool as_one);
std::vector<Adapter> adapters_in(const Graph& graph);
inline bool is_adapter(std::string_view parameter) {
  return parameter.find("/lora_") != std::string::npos;
}

}  // namespace lockstep
