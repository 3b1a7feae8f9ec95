#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Turns the gate and up projections of (B, T, 2N) into (B, T, N).
class SwiGluLayer : public Layer {
 public:
  explicit SwiGluLayer(Shape shape)
      : Layer({.output = std::move(shape), .reach = Reach::kRow, .keeps_input = true}) {}

  void forward(const LayerContext& context) override {
    context.run(ops::SwiGlu{context.input, context.output});
  }
  void backward(const LayerContext& context) override {
    context.run(ops::SwiGluBackward{context.input, context.grad_output, context.grad_input});
  }
};

}  // namespace

// Llama's MLP. The gate and up projections are one product.
Layers make_swiglu(const LayerSetup& setup) {
  const Index units = setup.arguments.size("units");
  const bool bias = setup.arguments.boolean("bias", false);
  const Shape inner = with_last_axis(setup.input, units);
  Layers layers;
  layers.push_back(make_projection(setup.name + "/gate_up", setup.input, 2 * units, bias));
  layers.push_back({std::make_unique<SwiGluLayer>(inner)});
  layers.push_back(make_projection(setup.name + "/down", inner, setup.input.back(), bias));
  return layers;
}

}  // namespace lockstep
