#include "ops/error.h"
#include "src/model/layer.h"

namespace lockstep {
namespace {

class View : public Layer {
 public:
  View(Shape shape, Layer* absorber) : Layer(std::move(shape)), absorber_(absorber) {}

  Finish give_up_finish() override {
    return absorber_ != nullptr ? absorber_->give_up_finish() : Finish{};
  }
  MemoryUse memory_use() const override { return {.is_view = true, .gradient_in_place = true}; }
  ConstFloats forward(const Pass& /*pass*/, ConstFloats in, Floats /*out*/) override { return in; }
  Floats backward(const Pass& /*pass*/, Floats gradient, Floats /*spare*/) override {
    return gradient;
  }

 private:
  Layer* absorber_;
};

}  // namespace

std::unique_ptr<Layer> make_view(Shape shape, Layer* absorber) {
  return std::make_unique<View>(std::move(shape), absorber);
}

std::unique_ptr<Layer> make_flatten(const LayerSetup& setup, Layer* /*previous*/) {
  return make_view({size_of(setup.input)});
}

std::unique_ptr<Layer> make_reshape(const LayerSetup& setup, Layer* /*previous*/) {
  const Shape shape = setup.arguments.sizes("shape");
  if (shape.empty() || std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<>()) !=
                           static_cast<double>(size_of(setup.input)))
    refuse("it needs a shape, such as 28x28x1, with as many values as {}.",
           format_shape(setup.input));
  return make_view(shape);
}

}  // namespace lockstep
