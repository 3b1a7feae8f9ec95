// The layers that are only an epilogue: activations, the residual add, and learnt positions.
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

class PointwiseLayer : public Layer {
 public:
  PointwiseLayer(Shape shape, LayerEpilogue epilogue)
      : Layer({.kind = LayerKind::kPointwise,
               .output = std::move(shape),
               .epilogue = epilogue,
               .may_overwrite_input = true,
               .gradient_storage = GradientStorage::kSame}) {}

  // Each sample is one row, so that the kernel vectorises even if the last axis is short.
  void forward(const LayerContext& context) override {
    const Index size = size_of(output_shape());
    const ops::Epilogue& epilogue = context.epilogue;
    context.run(
        ops::Pointwise{context.input.with_columns(size),
                       context.output.with_columns(size),
                       {epilogue.bias, epilogue.activation, epilogue.residual.with_columns(size),
                        epilogue.pre_activation.with_columns(size)}});
  }

  void backward(const LayerContext& context) override {
    context.epilogue_backward();
    announce_gradients(context.pass.gradient_ready);
  }
};

// Learnt position embeddings. The table is added as a bias of a whole sample's shape.
class Positions : public PointwiseLayer {
 public:
  explicit Positions(const LayerSetup& setup)
      : PointwiseLayer(setup.input, {}),
        table_{.name = setup.name + "/weight",
               .shape = setup.input,
               .initial_bound = kTransformerBound,
               .unit_shape = {setup.input.back(), 1},
               .is_sensitive = true} {
    traits_.epilogue.bias = &table_;
    parameters_ = {&table_};
    announced_ = {&table_};
  }

 private:
  Parameter table_;
};

Layers make_activation(const LayerSetup& setup, ops::Activation kind) {
  return only(make_pointwise(setup.input, {.activation = kind}));
}

}  // namespace

std::unique_ptr<Layer> make_pointwise(Shape shape, LayerEpilogue epilogue) {
  return std::make_unique<PointwiseLayer>(std::move(shape), epilogue);
}

Layers make_positions(const LayerSetup& setup) {
  check_sequence(setup.input);
  return only(std::make_unique<Positions>(setup));
}

Layers make_relu(const LayerSetup& setup) { return make_activation(setup, ops::Activation::kRelu); }

Layers make_tanh(const LayerSetup& setup) { return make_activation(setup, ops::Activation::kTanh); }

Layers make_sigmoid(const LayerSetup& setup) {
  return make_activation(setup, ops::Activation::kSigmoid);
}

Layers make_gelu(const LayerSetup& setup) {
  const bool approximate = setup.arguments.boolean("approx", false);
  return make_activation(setup, approximate ? ops::Activation::kGeluTanh : ops::Activation::kGelu);
}

}  // namespace lockstep
