#include "src/model/layer.h"

namespace lockstep {
namespace {

class DropoutLayer : public Layer {
 public:
  explicit DropoutLayer(const LayerSetup& setup)
      : Layer(setup.input),
        rate_(static_cast<float>(setup.arguments.number("rate", cli::kBelowOne))),
        number_(setup.number) {}

  MemoryUse memory_use() const override {
    return {.may_overwrite_input = true, .gradient_in_place = true};
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    if (pass.training) return drop(pass, in, out);
    if (in.data() != out.data()) pass.stream.copy(in, out);
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats /*spare*/) override {
    return drop(pass, gradient, gradient);
  }

 private:
  Floats drop(const Pass& pass, ConstFloats in, Floats out) const {
    pass.stream.run(ops::Dropout{in, out, size_of(output_shape()), rate_, pass.key.with(number_),
                                 pass.first_sample});
    return out;
  }

  float rate_;
  Index number_;
};

}  // namespace

std::unique_ptr<Layer> make_dropout(const LayerSetup& setup, Layer* /*previous*/) {
  return std::make_unique<DropoutLayer>(setup);
}

}  // namespace lockstep
