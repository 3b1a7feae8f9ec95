#include "ops/base/error.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Turns the queries, keys and values of (B, T, 3C) into (B, T, C).
class AttentionLayer : public Layer {
 public:
  AttentionLayer(const Shape& shape, Index heads, bool causal)
      : Layer({.output = shape,
               .reach = causal ? Reach::kRow : Reach::kSample,
               .keeps_input = true,
               .keeps_output = true,
               .scratch = {{1, heads * shape[0], true}}}),
        heads_(heads),
        causal_(causal) {
    const auto seq_len = static_cast<double>(shape[0]);
    const double keys_of_a_query = causal ? (seq_len + 1) / 2 : seq_len;
    traits_.multiply_adds = 2 * keys_of_a_query * seq_len * static_cast<double>(shape[1]);
  }

  void forward(const LayerContext& context) override { attend(context, {}, context.output); }
  void backward(const LayerContext& context) override {
    attend(context, context.grad_output, context.grad_input);
  }

 private:
  void attend(const LayerContext& context, ConstTensor grad_output, Tensor out) const {
    context.run(ops::Attention{.qkv = context.input,
                               .log_sum_exp = context.scratch[0],
                               .grad_output = grad_output,
                               .out = out,
                               .seq_len = output_shape()[0],
                               .heads = heads_,
                               .kv_heads = heads_,
                               .causal = causal_,
                               .tf32 = context.tf32,
                               .output = context.output});
  }

  Index heads_;
  bool causal_;
};

}  // namespace

void check_sequence(const Shape& input) {
  if (input.size() != 2)
    refuse("it takes samples of shape [time, features], not {}.", format_shape(input));
}

// The projections are nodes of the graph like any dense layer, so graph passes apply to them.
Layers make_attention(const LayerSetup& setup) {
  const Index heads = setup.arguments.size("heads");
  const bool causal = setup.arguments.boolean("causal", true);
  const bool bias = setup.arguments.boolean("bias", true);
  check_sequence(setup.input);
  const Index width = setup.input.back();
  if (width % heads != 0) refuse("{} heads do not divide its width of {}.", heads, width);
  Layers layers;
  layers.push_back(make_projection(setup.name + "/qkv", setup.input, 3 * width, bias));
  layers.push_back({std::make_unique<AttentionLayer>(setup.input, heads, causal)});
  layers.push_back(make_projection(setup.name + "/output", setup.input, width, bias));
  return layers;
}

}  // namespace lockstep
