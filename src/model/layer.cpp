#include "src/model/layer.h"

namespace lockstep {

void LayerContext::multiply(ops::Matmul product) const {
  product.tf32 = tf32;
  run(product);
}

ops::ActivationBackward LayerContext::activation_backward() const {
  return {epilogue.activation, is_monotonic(epilogue.activation) ? output : epilogue.pre_activation,
          grad_output};
}

void LayerContext::epilogue_backward() const {
  ops::ActivationBackward activation = activation_backward();
  const Index longest = grad_output.is_contiguous() ? grad_output.size() : grad_output.columns;
  const Index columns = grad_bias.empty() ? longest : grad_bias.size();
  activation.saved = activation.saved.with_columns(columns);
  activation.gradient = activation.gradient.with_columns(columns);
  if (!grad_bias.empty()) return run(ops::EpilogueBackward{activation, grad_bias, pass.accumulate});
  if (activation.kind != ops::Activation::kIdentity) run(activation);
}

void Layer::announce_gradients(const GradientReady& ready) const {
  if (!ready) return;
  for (const Parameter* parameter : announced_) {
    if (!parameter->is_frozen) ready(*parameter);
  }
}

}  // namespace lockstep
