#include "src/model/layer.h"

namespace lockstep {
namespace {

class LayerNormLayer : public Layer {
 public:
  explicit LayerNormLayer(const LayerSetup& setup)
      : Layer(setup.input),
        width_(setup.input.back()),
        epsilon_(static_cast<float>(setup.arguments.number("eps", cli::kPositive, 1e-5))),
        has_bias_(setup.arguments.boolean("bias", true)),
        gain_{.name = setup.name + "/gain", .shape = {width_}, .ones = {0, width_}},
        bias_{setup.name + "/bias", {width_}} {}

  std::vector<Parameter*> parameters() override {
    return has_bias_ ? std::vector{&gain_, &bias_} : std::vector{&gain_};
  }
  MemoryUse memory_use() const override { return {.keeps_input = true, .gradient_in_place = true}; }
  Index scratch_of_a_sample() const override { return 2 * size_of(output_shape()) / width_; }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& capacity) override {
    moments_ = {device, capacity.samples * scratch_of_a_sample()};
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    op_ = {false,
           in,
           gain_.values,
           bias_.values,
           moments_.first(pass.samples * scratch_of_a_sample()),
           out,
           epsilon_};
    pass.stream.run(op_);
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats /*spare*/) override {
    if (has_bias_) pass.stream.run(ops::ColumnSums{gradient, bias_.gradient, pass.accumulate});
    pass.stream.run(ops::ColumnSums{gradient, gain_.gradient, pass.accumulate,
                                    ops::ColumnSums::Term::kTimesRowNormal, op_.moments, op_.x});
    op_.backward = true;
    op_.out = gradient;
    pass.stream.run(op_);
    return gradient;
  }

 private:
  Index width_;
  float epsilon_;
  bool has_bias_;
  Parameter gain_;
  Parameter bias_;
  Buffer<float> moments_;
  ops::LayerNorm op_;
};

}  // namespace

std::unique_ptr<Layer> make_layernorm(const LayerSetup& setup, Layer* /*previous*/) {
  return std::make_unique<LayerNormLayer>(setup);
}

}  // namespace lockstep
