#include "src/model/graph.h"

#include <map>
#include <utility>

#include "ops/base/error.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

constexpr auto kLayers = std::to_array<Named<LayerFactory>>({
    {"attention", make_attention},
    {"avgpool", make_avgpool},
    {"batchnorm", make_batchnorm},
    {"conv", make_conv},
    {"dense", make_dense},
    {"dropout", make_dropout},
    {"embedding", make_embedding},
    {"flatten", make_flatten},
    {"geglu", make_geglu},
    {"gelu", make_gelu},
    {"globalpool", make_globalpool},
    {"layernorm", make_layernorm},
    {"leaky_relu", make_leaky_relu},
    {"lstm", make_lstm},
    {"maxpool", make_maxpool},
    {"positions", make_positions},
    {"relu", make_relu},
    {"repeat", nullptr},  // Blocks have no factory.
    {"rescale", make_rescale},
    {"reshape", make_reshape},
    {"residual", nullptr},
    {"rmsnorm", make_rmsnorm},
    {"shortcut", nullptr},
    {"sigmoid", make_sigmoid},
    {"softmax_forest", make_softmax_forest},
    {"softmax_tree", make_softmax_tree},
    {"swiglu", make_swiglu},
    {"tanh", make_tanh},
    {"zeropad", make_zeropad},
});

constexpr Index kMostNodes = 4096;

// The layer that gives a shortcut the shape of its branch.
std::string projection(const Shape& from, const Shape& to, bool bias) {
  if (with_last_axis(from, to.back()) == to)
    return fmt::format("dense({}, bias={})", to.back(), bias);
  if (to.size() == 3 && (from.size() == 2 || from.size() == 3)) {
    const Index down = ceil_div(from[0], to[0]);
    const Index across = ceil_div(from[1], to[1]);
    if (ceil_div(from[0], down) == to[0] && ceil_div(from[1], across) == to[1])
      return fmt::format("conv({}, 1, stride={}x{}, bias={})", to.back(), down, across, bias);
  }
  refuse(
      "its branch turns {} into {}, which no projection can match. Only the last axis may change, "
      "and images may shrink by a stride.",
      format_shape(from), format_shape(to));
}

class Builder {
 public:
  Builder(Shape input, Index outputs, ConstIndices counts)
      : graph{std::move(input)}, outputs_(outputs), counts_(counts) {}

  struct Scope {
    std::string prefix;
    std::map<std::string, int> counts;
  };

  // `outer` is the number of the enclosing block, as in "3.". Returns the layers spelled out.
  std::string add_all(std::span<const LayerSpec> specs, Scope& scope, const std::string& outer) {
    std::vector<std::string> canonical_spec;
    for (const LayerSpec& spec : specs) {
      const std::string path = outer + std::to_string(canonical_spec.size() + 1);
      const std::string name =
          fmt::format("{}{}_{}", scope.prefix, spec.kind, ++scope.counts[spec.kind]);
      try {
        canonical_spec.push_back(add(spec, name, scope, path + "."));
      } catch (const Placed&) {
        throw;
      } catch (const Error& error) {
        throw Placed(ExitStatus::kBadInput,
                     fmt::format("--model: layer {}, {}{}: {}", path, printable(spec.text),
                                 outer.empty() ? "" : " (" + printable(name) + ")", error.what()));
      }
    }
    return join(canonical_spec, " ");
  }

  Graph graph;

 private:
  struct Placed : Error {
    using Error::Error;
  };

  std::string add(const LayerSpec& spec, const std::string& name, Scope& scope,
                  const std::string& path) {
    const LayerFactory factory = value_in(kLayers, spec.kind);
    if (graph.nodes.empty() && !counts_.empty() && spec.kind != "embedding")
      refuse("a model of text starts with embedding.");
    check_not_ended();
    const bool is_block = factory == nullptr;
    if (is_block == spec.body.empty())
      refuse("{}", is_block ? "it needs layers in braces." : "it takes no layers in braces.");
    LayerArguments arguments(spec, outputs_);
    if (spec.kind == "residual") return add_residual(spec, arguments.finish(), name, path);
    if (spec.kind == "shortcut") refuse("it must come last in a residual block, after the branch.");
    if (spec.kind == "repeat") {
      const Index times = arguments.size("times");
      const std::string head = arguments.finish();
      std::string body;
      for (Index i = 0; i < times; ++i) body = add_turn(spec, scope, path);
      return fmt::format("{}{{{}}}", head, body);
    }
    const bool embeds = !graph.nodes.empty() && graph.nodes.front().word() == "embedding";
    Layers layers = factory({arguments, shape(), name, number_, counts_,
                             embeds ? graph.nodes.front().layer->parameters().front() : nullptr});
    std::string canonical_spec = arguments.finish();
    for (NamedLayer& part : layers) {
      append(part.name.empty() ? NamedLayer{std::move(part.layer), name, canonical_spec}
                               : std::move(part));
    }
    return canonical_spec;
  }

  std::string add_turn(const LayerSpec& spec, Scope& scope, const std::string& path) {
    const size_t begin = graph.nodes.size();
    const size_t blocks = graph.blocks.size();
    std::string body = add_all(spec.body, scope, path);
    // A softmax tree holds on to its input, so that must stay where it is.
    if (graph.blocks.size() == blocks && !graph.nodes.back().traits().computes_loss)
      graph.blocks.push_back({begin, graph.nodes.size()});
    return body;
  }

  void add_part(const std::string& text, const std::string& name) {
    Scope unused;
    add(parse_model(text).front(), name, unused, "");
  }

  // A block starts with a view, which its branch and its shortcut both read. No value has more than
  // those two readers, so the order in which its gradients are added cannot matter.
  std::string add_residual(const LayerSpec& spec, const std::string& head, const std::string& name,
                           const std::string& path) {
    const size_t outer_blocks = graph.blocks.size();
    append({make_view(shape()), name});
    const ValueId start = last_;
    Scope inside{name + "/"};
    const LayerSpec& shortcut = spec.body.back();
    const bool has_shortcut = shortcut.kind == "shortcut" && spec.body.size() > 1;
    std::string body = add_all(
        std::span(spec.body).first(spec.body.size() - (has_shortcut ? 1 : 0)), inside, path);
    check_not_ended();
    ValueId residual = start;
    if (const Shape output = shape(); has_shortcut) {
      if (shortcut.body.empty() || !shortcut.arguments.empty())
        refuse("shortcut takes only layers in braces.");
      residual = std::exchange(last_, start);
      Scope beside{name + "/shortcut/"};
      body += fmt::format(" shortcut{{{}}}", add_all(shortcut.body, beside,
                                                     fmt::format("{}{}.", path, spec.body.size())));
      check_not_ended();
      if (shape() != output)
        refuse("its branch gives {}, and its shortcut {}.", format_shape(output),
               format_shape(shape()));
    } else if (output != graph.shape_of(start)) {
      const std::string last = graph.nodes.back().canonical_spec;
      const bool normalised = last.starts_with("batchnorm");
      residual = std::exchange(last_, start);
      count_layer();
      add_part(projection(shape(), output, !normalised), name + "/projection");
      if (normalised) add_part(last, name + "/projection_norm");
    }
    append({make_pointwise(shape()), name, head});
    graph.nodes.back().residual = residual;
    graph.blocks.resize(outer_blocks);
    graph.blocks.push_back({start - 1, graph.nodes.size()});
    return fmt::format("{}{{{}}}", head, body);
  }

  void check_not_ended() const {
    if (!graph.nodes.empty() && graph.nodes.back().traits().computes_loss)
      refuse("nothing may follow {}.", graph.nodes.back().name);
  }

  void count_layer() {
    if (number_++ == kMostNodes)
      refuse("with its repeats, the model passes the limit of {} layers here.",
             with_commas(kMostNodes));
  }

  void append(NamedLayer named) {
    count_layer();
    check_size(named.layer->output_shape());
    for (const Parameter* parameter : named.layer->parameters()) check_size(parameter->shape);
    const LayerEpilogue epilogue = named.layer->traits().epilogue;
    graph.nodes.push_back({.name = std::move(named.name),
                           .canonical_spec = std::move(named.canonical_spec),
                           .layer = std::move(named.layer),
                           .input = last_,
                           .epilogue = epilogue});
    last_ = graph.output();
  }

  const Shape& shape() const { return graph.shape_of(last_); }

  ValueId last_ = 0;  // What the next layer reads.
  // Counts the nodes, and one more before each projection. It keys the masks of dropout, so resumed
  // runs depend on it.
  Index number_ = 0;
  Index outputs_;
  ConstIndices counts_;
};

}  // namespace

Graph build_graph(std::string_view text, const Shape& input, Index outputs, ConstIndices counts,
                  const std::string& prefix) {
  check_size(input);
  Builder builder(input, outputs, counts);
  Builder::Scope scope{prefix};
  builder.graph.canonical_spec = builder.add_all(parse_model(text), scope, "");
  return std::move(builder.graph);
}

}  // namespace lockstep
