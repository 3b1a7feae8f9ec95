#include "src/model/stage.h"

#include <map>

#include "ops/error.h"

namespace lockstep {
namespace {

constexpr std::array<Named<LayerFactory>, 22> kLayers{{
    {"attention", nullptr},  // Those without a factory are made of several stages.
    {"avgpool", make_avgpool},
    {"batchnorm", make_batchnorm},
    {"conv", make_conv},
    {"dense", make_dense},
    {"dropout", make_dropout},
    {"embedding", make_embedding},
    {"flatten", make_flatten},
    {"gelu", make_gelu},
    {"globalpool", make_globalpool},
    {"layernorm", make_layernorm},
    {"lstm", make_lstm},
    {"maxpool", make_maxpool},
    {"positions", make_positions},
    {"relu", make_relu},
    {"repeat", nullptr},

    {"reshape", make_reshape},
    {"residual", nullptr},
    {"sigmoid", make_sigmoid},
    {"softmax_forest", make_softmax_forest},
    {"softmax_tree", make_softmax_tree},
    {"tanh", make_tanh},
}};

constexpr Index kMostStages = 4096;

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
      : shape_(std::move(input)), outputs_(outputs), counts_(counts) {}

  struct Scope {
    std::string prefix;
    std::map<std::string, int> counts;
  };

  // `outer` is the place of the enclosing block, as in "3.". Returns the layers spelled out.
  std::string add_all(const std::vector<LayerSpec>& specs, Scope& scope, const std::string& outer) {
    std::vector<std::string> spelled;
    for (const LayerSpec& spec : specs) {
      const std::string place = outer + std::to_string(spelled.size() + 1);
      const std::string name =
          fmt::format("{}{}_{}", scope.prefix, spec.kind, ++scope.counts[spec.kind]);
      try {
        spelled.push_back(add(spec, name, scope, place + "."));
      } catch (const Placed&) {
        throw;
      } catch (const Error& error) {
        throw Placed(ExitStatus::kBadInput,
                     fmt::format("--model: layer {}, {}{}: {}", place, printable(spec.text),
                                 outer.empty() ? "" : " (" + printable(name) + ")", error.what()));
      }
    }
    return join(spelled, " ");
  }

  std::vector<Stage> stages;

 private:
  struct Placed : Error {
    using Error::Error;
  };

  std::string add(const LayerSpec& spec, const std::string& name, Scope& scope,
                  const std::string& place) {
    const LayerFactory factory = value_in(kLayers, spec.kind);
    if (stages.empty() && !counts_.empty() && spec.kind != "embedding")
      refuse("a model of text starts with embedding.");
    if (!stages.empty() && stages.back().spelled.starts_with("softmax_"))
      refuse("nothing may follow {}.", stages.back().name);
    const bool is_block = spec.kind == "residual" || spec.kind == "repeat";
    if (is_block == spec.body.empty())
      refuse("{}", is_block ? "it needs layers in braces." : "it takes no layers in braces.");
    LayerArguments arguments(spec, outputs_);
    if (spec.kind == "attention") return add_attention(arguments, name);
    if (spec.kind == "residual") return add_residual(spec, arguments.finish(), name, place);
    if (spec.kind == "repeat") {
      const Index times = arguments.size("times");
      const std::string head = arguments.finish();
      std::string body;
      for (Index i = 0; i < times; ++i) body = add_all(spec.body, scope, place);
      return fmt::format("{}{{{}}}", head, body);
    }
    Layer* first = stages.empty() ? nullptr : stages.front().layer.get();
    std::unique_ptr<Layer> layer =
        factory({arguments, shape_, name, std::ssize(stages), counts_, first},
                stages.empty() ? nullptr : stages.back().layer.get());
    append({name, arguments.finish(), std::move(layer)});
    return stages.back().spelled;
  }

  void add_part(const std::string& text, const std::string& name) {
    Scope unused;
    add(parse_model(text).front(), name, unused, "");
  }

  std::string add_attention(LayerArguments& arguments, const std::string& name) {
    const Index heads = arguments.size("heads");
    const bool causal = arguments.boolean("causal", true);
    const bool bias = arguments.boolean("bias", true);
    std::unique_ptr<Layer> core = make_attention(shape_, heads, causal);
    const Index width = shape_.back();
    add_part(fmt::format("dense({}, bias={})", 3 * width, bias), name + "/qkv");
    append({name, arguments.finish(), std::move(core)});
    add_part(fmt::format("dense({}, bias={})", width, bias), name + "/output");
    return arguments.finish();
  }

  std::string add_residual(const LayerSpec& spec, const std::string& head, const std::string& name,
                           const std::string& place) {
    const Shape input = shape_;
    append({name, "", make_view(input)}, Stage::Wiring::kFork);
    Scope inside{name + "/"};
    const std::string body = add_all(spec.body, inside, place);
    if (stages.back().spelled.starts_with("softmax_"))
      refuse("nothing may follow {}.", stages.back().name);
    if (const Shape output = shape_; output != input) {
      const std::string last = stages.back().spelled;
      const bool normalised = last.starts_with("batchnorm");
      append({name, "", make_view(input)}, Stage::Wiring::kSwap);
      add_part(projection(input, output, !normalised), name + "/projection");
      if (normalised) add_part(last, name + "/projection_norm");
    }
    append({name, head, make_view(shape_)}, Stage::Wiring::kJoin);
    return fmt::format("{}{{{}}}", head, body);
  }

  void append(Stage stage, Stage::Wiring wiring = Stage::Wiring::kLayer) {
    if (std::ssize(stages) == kMostStages)
      refuse("with its repeats, the model passes the limit of {} layers here.",
             with_commas(kMostStages));
    check_size(stage.layer->output_shape());
    for (const Parameter* parameter : stage.layer->parameters()) check_size(parameter->shape);
    stage.input_size = size_of(shape_);
    stage.wiring = wiring;
    shape_ = stage.layer->output_shape();
    stages.push_back(std::move(stage));
  }

  Shape shape_;  // Of what the stages so far give.
  Index outputs_;
  ConstIndices counts_;
};

}  // namespace

void check_size(const Shape& shape) {
  constexpr double kLargest = 0x1p40;
  if (std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<>()) > kLargest) {
    refuse("an array of shape {} does not fit in memory.", format_shape(shape));
  }
}

BuiltStages build_stages(std::string_view text, const Shape& input, Index outputs,
                         ConstIndices counts, const std::string& prefix) {
  check_size(input);
  Builder builder(input, outputs, counts);
  Builder::Scope scope{prefix};
  std::string spelled = builder.add_all(parse_model(text), scope, "");
  return {std::move(builder.stages), std::move(spelled)};
}

}  // namespace lockstep
