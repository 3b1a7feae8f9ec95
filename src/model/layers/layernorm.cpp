#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Unless it centers its rows, it is RMSNorm, which also has no bias.
class LayerNormLayer : public Layer {
 public:
  LayerNormLayer(const LayerSetup& setup, bool centers)
      : Layer({.kind = LayerKind::kLayerNorm,
               .output = setup.input,
               .reach = Reach::kRow,
               .keeps_input = true,
               .gradient_storage = GradientStorage::kAnywhere,
               .can_accumulate = true,
               .scratch = {{size_of(setup.input) / setup.input.back(), 2, true}}}),
        centers_(centers),
        epsilon_(static_cast<float>(setup.arguments.number("eps", cli::kPositive, 1e-5))),
        gain_{.name = setup.name + "/gain",
              .shape = {setup.input.back()},
              .ones = {0, setup.input.back()}},
        bias_{setup.name + "/bias", gain_.shape} {
    parameters_ = {&gain_};
    if (centers && setup.arguments.boolean("bias", true)) parameters_.push_back(&bias_);
  }

  void forward(const LayerContext& context) override {
    context.run(ops::LayerNorm{context.input, gain_.values, bias_.values, moments(context),
                               context.output, epsilon_, context.residual, context.sum, centers_});
  }

  void backward(const LayerContext& context) override {
    if (std::ranges::any_of(parameters_, &Parameter::is_trained))
      context.run(ops::LayerNormParameterGradients{context.input, moments(context),
                                                   context.grad_output, gain_.gradient,
                                                   bias_.gradient, context.pass.accumulate});
    if (context.grad_input.empty()) return;
    context.run(ops::LayerNormBackward{context.input, gain_.values, moments(context),
                                       context.grad_output, context.grad_input,
                                       context.accumulate_grad_input, centers_});
  }

 private:
  static Tensor moments(const LayerContext& context) { return context.scratch[0]; }

  bool centers_;
  float epsilon_;
  Parameter gain_;
  Parameter bias_;  // Its tensors stay empty unless it is among the parameters.
};

}  // namespace

Layers make_layernorm(const LayerSetup& setup) {
  return only(std::make_unique<LayerNormLayer>(setup, true));
}

Layers make_rmsnorm(const LayerSetup& setup) {
  return only(std::make_unique<LayerNormLayer>(setup, false));
}

}  // namespace lockstep
