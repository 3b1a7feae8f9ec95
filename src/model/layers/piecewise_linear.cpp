#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

class PiecewiseLinearLayer : public Layer {
 public:
  // Without `negative_slope` it is one straight line.
  PiecewiseLinearLayer(const Shape& shape, double slope, double offset,
                       std::optional<double> negative_slope)
      : Layer({.output = shape,
               .keeps_input = negative_slope.has_value(),
               .gradient_storage = GradientStorage::kAnywhere}),
        slope_(static_cast<float>(slope)),
        offset_(static_cast<float>(offset)),
        negative_slope_(static_cast<float>(negative_slope.value_or(slope))) {}

  void forward(const LayerContext& context) override {
    apply(context, context.input, context.output, offset_);
  }
  void backward(const LayerContext& context) override {
    apply(context, context.grad_output, context.grad_input, 0);
  }

 private:
  void apply(const LayerContext& context, ConstTensor in, Tensor out, float offset) const {
    const Index size =
        context.pass.segments.empty() ? size_of(output_shape()) : output_shape().back();
    const ConstTensor sign = traits_.keeps_input ? context.input.with_columns(size) : ConstTensor();
    context.run(ops::PiecewiseLinear{in.with_columns(size), out.with_columns(size), slope_, offset,
                                     sign, negative_slope_});
  }

  float slope_;
  float offset_;
  float negative_slope_;
};

constexpr cli::Bounds kAnyNumber{.low = -1e30};

}  // namespace

Layers make_leaky_relu(const LayerSetup& setup) {
  return only(std::make_unique<PiecewiseLinearLayer>(
      setup.input, 1, 0, setup.arguments.number("slope", kAnyNumber, 0.01)));
}

Layers make_rescale(const LayerSetup& setup) {
  const double scale = setup.arguments.number("scale", kAnyNumber);
  return only(std::make_unique<PiecewiseLinearLayer>(
      setup.input, scale, setup.arguments.number("offset", kAnyNumber, 0), std::nullopt));
}

}  // namespace lockstep
