

#include "src/model/layers/affine.h"
#include "src/model/window.h"

namespace lockstep {
namespace {

class Conv : public Affine {
 public:
  Conv(const LayerSetup& setup, const ops::Window& window, Index filters)
      : Affine(setup, {window.down.out, window.across.out, filters},
               {window.down.size, window.across.size, window.channels, filters}),
        window_(window) {}

 private:
  using Kind = ops::Convolve::Kind;

  ops::Window window() const override { return window_; }

  // Then it is a plain matrix product.
  bool is_pointwise() const {
    return window_.taps() == 1 && window_.pixels_in() == window_.pixels_out();
  }

  ops::Convolve op(const Pass& pass, Kind kind, ConstFloats slopes, Floats out) const {
    return {.kind = kind,
            .window = window_,
            .filters = units(),
            .samples = pass.samples,
            .images = input(),
            .weights = weight().values,
            .slopes = slopes,
            .out = out,
            .precision = precision()};
  }

  void find_output(const Pass& pass, Floats out) override {
    if (is_pointwise()) return Affine::find_output(pass, out);
    ops::Convolve forward = op(pass, Kind::kForward, {}, out);
    forward.bias = finish().bias_values();
    forward.activation = finish().activation;
    pass.stream.run(forward);
  }

  void find_weight_gradient(const Pass& pass, ConstFloats slopes) override {
    if (is_pointwise()) return Affine::find_weight_gradient(pass, slopes);
    ops::Convolve backward = op(pass, Kind::kWeightGradient, slopes, weight().gradient);
    backward.accumulate = pass.accumulate;
    pass.stream.run(backward);
  }

  void find_input_gradient(const Pass& pass, ConstFloats slopes, Floats out) override {
    if (is_pointwise()) return Affine::find_input_gradient(pass, slopes, out);
    pass.stream.run(op(pass, Kind::kInputGradient, slopes, out));
  }

  ops::Window window_;
};

}  // namespace

std::unique_ptr<Layer> make_conv(const LayerSetup& setup, Layer* /*previous*/) {
  const Index filters = setup.arguments.size("channels");
  return std::make_unique<Conv>(setup, window_of(setup, false), filters);
}

}  // namespace lockstep
