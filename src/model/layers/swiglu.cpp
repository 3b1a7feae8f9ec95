#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Turns the gate and up projections of (B, T, 2N) into (B, T, N).
class SwiGluLayer : public Layer {
 public:
  SwiGluLayer(Shape shape, bool is_gelu)
      : Layer({.output = std::move(shape), .reach = Reach::kRow, .keeps_input = true}),
        is_gelu_(is_gelu) {}

  void forward(const LayerContext& context) override {
    context.run(ops::SwiGlu{context.input, context.output, is_gelu_});
  }
  void backward(const LayerContext& context) override {
    context.run(
        ops::SwiGluBackward{context.input, context.grad_output, context.grad_input, is_gelu_});
  }

 private:
  bool is_gelu_;
};

// Llama's MLP. The gate and up projections are one product.
Layers make_gated_mlp(const LayerSetup& setup, bool is_gelu) {
  const Index units = setup.arguments.size("units");
  const bool bias = setup.arguments.boolean("bias", false);
  const Shape inner = with_last_axis(setup.input, units);
  Layers layers;
  layers.push_back(make_projection(setup.name + "/gate_up", setup.input, 2 * units, bias,
                                   {{"gate", {0, units}}, {"up", {units, 2 * units}}}));
  layers.push_back({std::make_unique<SwiGluLayer>(inner, is_gelu)});
  layers.push_back(make_projection(setup.name + "/down", inner, setup.input.back(), bias));
  return layers;
}

}  // namespace

Layers make_swiglu(const LayerSetup& setup) { return make_gated_mlp(setup, false); }
Layers make_geglu(const LayerSetup& setup) { return make_gated_mlp(setup, true); }

}  // namespace lockstep
