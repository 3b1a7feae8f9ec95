#include "src/model/passes/adapters.h"

#include <cmath>
#include <set>

#include "src/model/passes/freezing.h"

namespace lockstep {
namespace {

// Room for x * A and its gradient, which all adapters share. The backward pass computes the first
// again, since keeping it would make a recomputed block run its last product too.
struct LowRankMemory {
  Index of_a_sample = 0;
  Buffer<std::byte> bytes;
};

class AdaptedLayer : public Layer {
 public:
  AdaptedLayer(Node& node, const std::vector<Named<Range>>& parts, const AdapterSettings& settings,
               std::shared_ptr<LowRankMemory> memory)
      : Layer(node.traits()),
        base_(std::move(node.layer)),
        memory_(std::move(memory)),
        scale_(static_cast<float>(settings.scale())),
        b_(parts.size()) {
    const Index inputs = traits_.window.channels;
    const Index rank = settings.rank;
    traits_.has_adapter = true;
    // As in PEFT, A starts like a dense layer and B at zero, so the model starts as its base.
    a_ = {.name = node.name + "/lora_a",
          .shape = {inputs, std::ssize(parts) * rank},
          .initial_bound = 1 / std::sqrt(static_cast<float>(inputs))};
    parameters_ = base_->parameters();
    parameters_.push_back(&a_);
    for (Index i = 0; const auto& [name, columns] : parts) {
      b_[i] = {fmt::format("{}/lora_b{}{}", node.name, name.empty() ? "" : "_", name),
               {rank, columns.size()}};
      parameters_.push_back(&b_[i]);
      adapters.push_back(
          {traits_.weight->name, a_.name, b_[i].name, {i * rank, (i + 1) * rank}, columns});
      ++i;
    }
    announced_ = {&a_};  // It lies last in the gradient.
    memory_->of_a_sample =
        std::max(memory_->of_a_sample, size_of(with_last_axis(output_shape(), a_.shape[1])));
  }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& capacity,
                Precision precision) override {
    const Index half = round_up(
        capacity.samples * memory_->of_a_sample * element_bytes(working_type(precision)), 256);
    if (memory_->bytes.size() < 2 * half) memory_->bytes = {device, 2 * half};
  }

  void forward(const LayerContext& context) override {
    const bool activates = context.epilogue.activation != ops::Activation::kIdentity;
    LayerContext plain = context;
    if (activates) plain.epilogue = {};
    if (activates) plain.working_bias = {};
    base_->forward(plain);
    const Tensor low = project(context);
    for (size_t i = 0; i < b_.size(); ++i) {
      context.multiply({{low.column_range(adapters[i].of_a)},
                        b_[i].operand(),
                        context.output.column_range(adapters[i].of_weight),
                        true});
    }
    if (activates) context.run(ops::Pointwise{context.output, context.output, context.epilogue});
  }

  void backward(const LayerContext& context) override {
    base_->backward(context);  // It takes grad_output through the epilogue.
    const bool accumulate = context.pass.accumulate;
    const Tensor low = project(context);
    const Tensor grad_low(low.data + memory_->bytes.size() / 2, low.type, low.rows, low.columns);
    for (size_t i = 0; i < b_.size(); ++i) {
      const Tensor gradient = context.grad_output.column_range(adapters[i].of_weight);
      context.multiply(
          {{low.column_range(adapters[i].of_a), true}, {gradient}, b_[i].gradient, accumulate});
      context.multiply({{gradient}, b_[i].operand(true), grad_low.column_range(adapters[i].of_a)});
    }
    scale(context, grad_low);
    context.multiply({{context.input, true}, {grad_low}, a_.gradient, accumulate});
    announce_gradients(context.pass.gradient_ready);
    if (!context.grad_input.empty())
      context.multiply({{grad_low}, a_.operand(true), context.grad_input, true});
  }

  std::vector<Adapter> adapters;

 private:
  void scale(const LayerContext& context, const Tensor& values) const {
    context.run(ops::PiecewiseLinear{values.flat(), values.flat(), scale_});
  }

  Tensor project(const LayerContext& context) const {
    const Tensor low(memory_->bytes.span().data(), context.input.type, context.input.rows,
                     a_.shape[1]);
    context.multiply({{context.input}, a_.operand(), low});
    scale(context, low);
    return low;
  }

  std::unique_ptr<Layer> base_;
  std::shared_ptr<LowRankMemory> memory_;
  float scale_;
  Parameter a_;
  std::vector<Parameter> b_;
};

// PEFT's q_proj is our q, and so on.
std::string in_our_words(const std::string& pattern) {
  if (pattern == "all-linear") return "*";
  if (pattern == "o_proj") return "output";
  return pattern.substr(0, pattern.size() - (pattern.ends_with("_proj") ? 5 : 0));
}

}  // namespace

void add_adapters(Graph& graph, const AdapterSettings& settings, bool as_one) {
  const auto memory = std::make_shared<LowRankMemory>();
  std::set<std::string> unused(settings.layers.begin(), settings.layers.end());
  for (const Block block : graph.blocks) {
    for (Node& node : std::span(graph.nodes).subspan(block.begin, block.end - block.begin)) {
      if (!node.is_dense() || node.traits().weight->shape.size() != 2 ||
          node.layer->parameters().empty())
        continue;
      std::vector<Named<Range>> parts = node.traits().parts;
      if (parts.empty() || as_one) parts = {{"", {0, node.traits().output.back()}}};
      std::erase_if(parts, [&](const Named<Range>& part) {
        const std::string name =
            part.name.empty()
                ? node.name
                : fmt::format("{}/{}", node.name.substr(0, node.name.rfind('/')), part.name);
        bool is_named = settings.layers.empty();
        for (const std::string& pattern : settings.layers) {
          if (!is_named_by(name, in_our_words(pattern)) && !node.name.ends_with("/" + pattern))
            continue;
          unused.erase(pattern);
          is_named = true;
        }
        return !is_named;
      });
      if (!parts.empty())
        node.layer = std::make_unique<AdaptedLayer>(node, parts, settings, memory);
    }
  }
  if (!unused.empty())
    refuse(
        R"(--lora-layers: "{}" matches no projection inside a block. Give a part such as q, v or down, a kind such as attention, or a name such as residual_[1-8].)",
        printable(*unused.begin()));
  if (memory->of_a_sample == 0)
    refuse("--lora needs dense layers or attention inside residual or repeat blocks.");
}

std::vector<Adapter> adapters_in(const Graph& graph) {
  std::vector<Adapter> all;
  for (const Node& node : graph.nodes) {
    if (const auto* layer = dynamic_cast<const AdaptedLayer*>(node.layer.get()))
      std::ranges::copy(layer->adapters, std::back_inserter(all));
  }
  return all;
}

}  // namespace lockstep
