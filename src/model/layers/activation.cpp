#include "src/model/layer.h"

namespace lockstep {
namespace {

class ActivationLayer : public Layer {
 public:
  ActivationLayer(Shape shape, ops::Activation kind) : Layer(std::move(shape)), kind_(kind) {}

  MemoryUse memory_use() const override {
    const bool by_output = slope_from_output(kind_);
    return {.keeps_input = !by_output,
            .keeps_output = by_output,
            .may_overwrite_input = true,
            .gradient_in_place = true};
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    pass.stream.run(ops::Activate{kind_, in, {}, out, size_of(output_shape())});
    saved_ = slope_from_output(kind_) ? out : in;
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats /*spare*/) override {
    pass.stream.run(ops::ActivateBackward{kind_, saved_, gradient});
    return gradient;
  }

 private:
  ops::Activation kind_;
  ConstFloats saved_;
};

std::unique_ptr<Layer> make_activation(const LayerSetup& setup, Layer* previous,
                                       ops::Activation kind) {
  if (previous != nullptr && previous->absorb(kind)) return make_view(setup.input, previous);
  return std::make_unique<ActivationLayer>(setup.input, kind);
}

}  // namespace

std::unique_ptr<Layer> make_relu(const LayerSetup& setup, Layer* previous) {
  return make_activation(setup, previous, ops::Activation::kRelu);
}

std::unique_ptr<Layer> make_tanh(const LayerSetup& setup, Layer* previous) {
  return make_activation(setup, previous, ops::Activation::kTanh);
}

std::unique_ptr<Layer> make_sigmoid(const LayerSetup& setup, Layer* previous) {
  return make_activation(setup, previous, ops::Activation::kSigmoid);
}

std::unique_ptr<Layer> make_gelu(const LayerSetup& setup, Layer* previous) {
  const bool approximate = setup.arguments.boolean("approx", false);
  return make_activation(setup, previous,
                         approximate ? ops::Activation::kGeluTanh : ops::Activation::kGelu);
}

}  // namespace lockstep
