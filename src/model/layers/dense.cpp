#include <cmath>

#include "src/model/layer.h"

namespace lockstep {
namespace {

// out[rows, units] = activation(in[rows, inputs] * weight + bias), where every axis but the last
// counts as rows.
class Dense : public Layer {
 public:
  explicit Dense(const LayerSetup& setup)
      : Layer(with_last_axis(setup.input, setup.arguments.size("units"))),
        inputs_(setup.input.back()),
        units_(output_shape().back()),
        has_bias_(setup.arguments.boolean("bias", true)),
        weight_{
            setup.name + "/weight", {inputs_, units_}, 1 / std::sqrt(static_cast<float>(inputs_))},
        bias_{setup.name + "/bias", {units_}} {}

  std::vector<Parameter*> parameters() override {
    return has_bias_ ? std::vector{&weight_, &bias_} : std::vector{&weight_};
  }

  void announce_gradients(const GradientReady& ready) const override { ready(weight_); }

  bool absorb(ops::Activation activation) override {
    if (slope_from_output(activation)) activation_ = activation;
    return activation_ == activation;
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    in_ = in;
    out_ = out;
    multiply(pass, {{in}, {weight_.values}, out, rows(), units_, inputs_});
    if (has_bias_ || activation_ != ops::Activation::kIdentity) {
      pass.stream.run(ops::Activate{activation_, out, bias_.values, out, units_});
    }
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats spare) override {
    if (activation_ != ops::Activation::kIdentity) {
      pass.stream.run(ops::ActivateBackward{activation_, out_, gradient});
    }
    if (has_bias_) pass.stream.run(ops::ColumnSums{gradient, bias_.gradient, pass.accumulate});
    multiply(pass,
             {{in_, true}, {gradient}, weight_.gradient, inputs_, units_, rows(), pass.accumulate});
    if (pass.gradient_ready) pass.gradient_ready(weight_);
    if (!spare.empty()) {
      multiply(pass, {{gradient}, {weight_.values, true}, spare, rows(), inputs_, units_});
    }
    return spare;
  }

 private:
  Index rows() const { return std::ssize(in_) / inputs_; }

  Index inputs_;
  Index units_;
  bool has_bias_;
  Parameter weight_;
  Parameter bias_;
  ops::Activation activation_ = ops::Activation::kIdentity;
  ConstFloats in_;
  ConstFloats out_;
};

}  // namespace

std::unique_ptr<Layer> make_dense(const LayerSetup& setup, Layer* /*previous*/) {
  return std::make_unique<Dense>(setup);
}

}  // namespace lockstep
