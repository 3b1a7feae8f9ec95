#include "src/model/layer_table.h"

#include "ops/base/error.h"

namespace lockstep {

std::string layer_table(const Model& model, const Shape& input) {
  std::vector<std::array<std::string, 4>> rows{{"input", "", format_shape(input), ""}};
  for (const Node& node : model.nodes()) {
    if (node.canonical_spec.empty()) continue;
    Index count = 0;
    for (const Parameter* parameter : node.layer->parameters()) count += size_of(parameter->shape);
    rows.push_back({node.name, node.canonical_spec, format_shape(node.layer->output_shape()),
                    count > 0 ? with_commas(count) : ""});
  }
  std::array<size_t, 4> widths{};
  for (const auto& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table = "model: " + count_of(model.parameters().count(), "parameter");
  for (const auto& row : rows) {
    table += "\n  ";
    table += trim(fmt::format("{:<{}}  {:<{}}  {:<{}}  {:>{}}", row[0], widths[0], row[1],
                              widths[1], row[2], widths[2], row[3], widths[3]));
  }
  return table;
}

}  // namespace lockstep
