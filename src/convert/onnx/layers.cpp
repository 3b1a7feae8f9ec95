#include <cmath>
#include <numbers>

#include "src/convert/onnx/parts.h"
#include "src/model/layers/attention.h"

namespace lockstep::onnx_export {
namespace {

constexpr cli::Bounds kAnySize{.low = -1e30};

// One layer on its way into the graph.
struct Site {
  GraphBuilder& graph;
  const io::Checkpoint& weights;
  const Node& node;
  const Shape& shape;  // Of its input.
  LayerArguments arguments;
  Value input;
  Value residual;

  std::vector<float> values_of(const Parameter& parameter) const {
    return weights.find("model/" + parameter.name)->read_all();
  }
  const Parameter& parameter(size_t number) const { return *node.layer->parameters().at(number); }
  Value constant(const Parameter& own) const { return graph.floats(values_of(own), own.shape); }
  Value with(const char* op, const Value& value, double number) const {
    return graph.op(op, {value, graph.scalar(number)});
  }
  Value with_bias(const Value& value) const {
    const Parameter* bias = node.epilogue.bias;
    return bias == nullptr ? value : graph.op("Add", {value, constant(*bias)});
  }
};

// For each axis, the padding before and then that after.
Shape pads_of(const ops::Window& window) {
  const auto after = [](const ops::Slide& side) {
    return std::max<Index>(0, side.start_of(side.out - 1) + side.size - side.in);
  };
  return {window.down.pad, window.across.pad, after(window.down), after(window.across)};
}

// ONNX has the channels first. Runtimes drop the transposes that cancel.
Value slide(Site& site, const char* op, const std::vector<Value>& more = {}) {
  const ops::Window& window = site.node.traits().window;
  GraphBuilder& graph = site.graph;
  const Value image = site.shape.size() == 3
                          ? site.input
                          : graph.reshape(site.input, {window.down.in, window.across.in, 1});
  std::vector<Value> inputs{graph.transpose(image, {0, 3, 1, 2})};
  inputs.insert(inputs.end(), more.begin(), more.end());
  return graph.transpose(graph.op(op, inputs,
                                  {{"kernel_shape", Shape{window.down.size, window.across.size}},
                                   {"strides", Shape{window.down.stride, window.across.stride}},
                                   {"pads", pads_of(window)}}),
                         {0, 2, 3, 1});
}

Value conv(Site& site) {
  std::vector<Value> more{site.graph.transpose(site.constant(site.parameter(0)), {3, 2, 0, 1})};
  if (site.node.epilogue.bias != nullptr) more.push_back(site.constant(*site.node.epilogue.bias));
  return slide(site, "Conv", more);
}

Value dense(Site& site) {
  const Parameter& weight = *site.node.traits().weight;
  const Value matrix = site.constant(weight);
  return site.with_bias(site.graph.op(
      "MatMul", {site.input, weight.is_embedding ? site.graph.transpose(matrix, {1, 0}) : matrix}));
}

Value globalpool(Site& site) {
  Shape axes(site.shape.size() - 1);
  std::iota(axes.begin(), axes.end(), 1);
  return site.graph.op(site.node.is(LayerKind::kMaxPool) ? "ReduceMax" : "ReduceMean", {site.input},
                       {{"axes", axes}, {"keepdims", Index{0}}});
}

Value zeropad(Site& site) {
  const Shape pads = pads_of(site.node.traits().window);
  return site.graph.op(
      "Pad", {site.input, site.graph.ints({0, pads[0], pads[1], 0, 0, pads[2], pads[3], 0})});
}

Value batchnorm(Site& site) {
  const double epsilon = site.arguments.number("eps", cli::kPositive);
  std::vector<float> gain = site.values_of(site.parameter(0));
  const std::vector<float> running = site.values_of(site.parameter(2));
  const Shape shape{std::ssize(gain)};
  for (size_t i = 0; i < gain.size(); ++i)
    gain[i] = static_cast<float>(gain[i] / std::sqrt(running[gain.size() + i] + epsilon));
  GraphBuilder& graph = site.graph;
  const Value centred =
      graph.op("Sub", {site.input, graph.floats(std::span(running).first(gain.size()), shape)});
  return graph.op("Add", {graph.op("Mul", {centred, graph.floats(gain, shape)}),
                          site.constant(site.parameter(1))});
}

Value layernorm(Site& site) {
  std::vector<Value> inputs{site.input};
  for (const Parameter* own : site.node.layer->parameters()) inputs.push_back(site.constant(*own));
  const auto epsilon = static_cast<float>(site.arguments.number("eps", cli::kPositive));
  return site.graph.op("LayerNormalization", inputs, {{"epsilon", epsilon}});
}

Value rmsnorm(Site& site) {
  GraphBuilder& graph = site.graph;
  const Value square = graph.op("ReduceMean", {graph.op("Mul", {site.input, site.input})},
                                {{"axes", Shape{std::ssize(site.shape)}}});
  const Value root =
      graph.op("Sqrt", {site.with("Add", square, site.arguments.number("eps", cli::kPositive))});
  return graph.op("Mul", {graph.op("Div", {site.input, root}), site.constant(site.parameter(0))});
}

Value gelu_of(const Site& site, const Value& x, bool approximates) {
  GraphBuilder& graph = site.graph;
  const auto cubic = [&] {
    return graph.op("Add", {x, site.with("Mul", site.with("Pow", x, 3), 0.044715)});
  };
  const Value odd =
      approximates ? graph.op("Tanh", {site.with("Mul", cubic(), std::sqrt(2 / std::numbers::pi))})
                   : graph.op("Erf", {site.with("Div", x, std::numbers::sqrt2)});
  return graph.op("Mul", {site.with("Mul", x, 0.5), site.with("Add", odd, 1)});
}

Value gated(Site& site) {
  GraphBuilder& graph = site.graph;
  const Index units = site.shape.back() / 2;
  const Value gate = graph.slice(site.input, -1, {0, units});
  return graph.op(
      "Mul", {site.node.word() == "geglu" ? gelu_of(site, gate, true)
                                          : graph.op("Mul", {gate, graph.op("Sigmoid", {gate})}),
              graph.slice(site.input, -1, {units, 2 * units})});
}

Value rescale(Site& site) {
  const Value scaled = site.with("Mul", site.input, site.arguments.number("scale", kAnySize));
  return site.with("Add", scaled, site.arguments.number("offset", kAnySize, 0));
}

Value positions(Site& site) {
  const Value table = site.constant(site.parameter(0));
  return site.graph.op("Add", {site.input, site.graph.slice(table, 0, {0, site.shape.front()})});
}

Value lstm(Site& site) {
  GraphBuilder& graph = site.graph;
  const Index units = site.node.traits().output.back();
  // ONNX has a row for each gate's unit, in the order input, output, forget, candidate.
  const auto reordered = [&](size_t number, Index copies) {
    const std::vector<float> ours = site.values_of(site.parameter(number));
    const Index inputs = std::ssize(ours) / (4 * units);
    std::vector<float> theirs;
    for (const Index gate : {0, 3, 1, 2}) {
      for (Index i = 0; i < units * inputs; ++i)
        theirs.push_back(ours[i % inputs * 4 * units + gate * units + i / inputs]);
    }
    theirs.resize(theirs.size() * copies);  // It has a second bias.
    return graph.floats(theirs, copies > 1 ? Shape{1, 8 * units} : Shape{1, 4 * units, inputs});
  };
  const Value all = graph.op(
      "LSTM",
      {graph.transpose(site.input, {1, 0, 2}), reordered(0, 1), reordered(1, 1), reordered(2, 2)},
      {{"hidden_size", units}});
  const Index times = site.shape.front();
  const Shape& output = site.node.traits().output;
  const Value kept = output.size() == 1 ? graph.slice(all, 0, {times - 1, times}) : all;
  return graph.reshape(graph.transpose(kept, {2, 0, 1, 3}), output);
}

// Its projections are layers of their own.
Value attention(Site& site) {
  GraphBuilder& graph = site.graph;
  const Shape& output = site.node.traits().output;
  const AttentionArguments own = AttentionArguments::from(site.arguments, output.back());
  const Index times = output.front();
  const Value all = graph.transpose(
      graph.reshape(site.input, {times, own.heads + 2 * own.kv_heads, own.head_size}),
      {0, 2, 1, 3});
  const auto heads_from = [&](Index first, Index count) {
    Shape heads(own.heads);
    for (Index head = 0; head < own.heads; ++head) heads[head] = first + head * count / own.heads;
    return graph.op("Gather", {all, graph.ints(heads)}, {{"axis", Index{1}}});
  };
  std::vector<float> mask(times * times);
  for (Index i = 0; i < std::ssize(mask); ++i) {
    const Index back = i / times - i % times;
    if ((own.causal && back < 0) || (own.window > 0 && back >= own.window)) mask[i] = -INFINITY;
  }
  const Value keys = graph.transpose(heads_from(own.heads, own.kv_heads), {0, 1, 3, 2});
  const Value scores = site.with("Div", graph.op("MatMul", {heads_from(0, own.heads), keys}),
                                 std::sqrt(own.head_size));
  const Value shares =
      graph.op("Softmax", {graph.op("Add", {scores, graph.floats(mask, {times, times})})});
  const Value mixed =
      graph.op("MatMul", {shares, heads_from(own.heads + own.kv_heads, own.kv_heads)});
  return graph.reshape(graph.transpose(mixed, {0, 2, 1, 3}), output);
}

Value view(Site& site) {
  const Shape& output = site.node.traits().output;
  return output == site.shape ? site.input : site.graph.reshape(site.input, output);
}

constexpr auto kExporters = std::to_array<Named<Value (*)(Site&)>>({
    {"attention", attention},
    {"avgpool", [](Site& site) { return slide(site, "AveragePool"); }},
    {"batchnorm", batchnorm},
    {"conv", conv},
    {"dense", dense},
    {"dropout", view},
    {"embedding",
     [](Site& site) {
       return site.graph.op("Gather", {site.constant(site.parameter(0)), site.input});
     }},
    {"flatten", view},
    {"geglu", gated},
    {"gelu",
     [](Site& site) { return gelu_of(site, site.input, site.arguments.boolean("approx", false)); }},
    {"globalpool", globalpool},
    {"layernorm", layernorm},
    {"leaky_relu",
     [](Site& site) {
       const auto slope = static_cast<float>(site.arguments.number("slope", kAnySize));
       return site.graph.op("LeakyRelu", {site.input}, {{"alpha", slope}});
     }},
    {"lstm", lstm},
    {"maxpool", [](Site& site) { return slide(site, "MaxPool"); }},
    {"positions", positions},
    {"relu", [](Site& site) { return site.graph.op("Relu", {site.input}); }},
    {"rescale", rescale},
    {"reshape", view},
    {"residual",
     [](Site& site) {
       return site.graph.op("Add", {site.input, site.residual});
     }},
    {"rmsnorm", rmsnorm},
    {"sigmoid", [](Site& site) { return site.graph.op("Sigmoid", {site.input}); }},
    {"swiglu", gated},
    {"tanh", [](Site& site) { return site.graph.op("Tanh", {site.input}); }},
    {"zeropad", zeropad},
});

}  // namespace

Value add_layers(GraphBuilder& graph, const SavedModel& saved, const io::Checkpoint& weights,
                 const Value& input) {
  const Graph layers =
      build_graph(saved.settings.at("model"), saved.task.input, saved.task.outputs);
  std::vector<Value> values{input};
  for (const Node& node : layers.nodes) {
    if (node.canonical_spec.empty() && node.is(LayerKind::kView)) {  // The start of a block.
      values.push_back(values[node.input]);
      continue;
    }
    const auto* exporter = std::ranges::find_if(
        kExporters, [&](const auto& entry) { return entry.name == node.word(); });
    if (exporter == kExporters.end() || node.name.ends_with("/qk_norm"))
      refuse("the layer {} cannot be exported to ONNX. --format safetensors takes any model.",
             node.name);
    graph.scope = node.name;
    const LayerSpec spec = node.residual ? LayerSpec() : parse_model(node.canonical_spec).front();
    Site site{graph,
              weights,
              node,
              layers.shape_of(node.input),
              {spec, saved.task.outputs},
              values[node.input],
              values[node.residual.value_or(0)]};
    values.push_back(exporter->value(site));
  }
  return values.back();
}

}  // namespace lockstep::onnx_export
