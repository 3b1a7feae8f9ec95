#include "src/model/layer.h"

namespace lockstep {
namespace {

class View : public Layer {
 public:
  using Layer::Layer;
  bool needs_output() const override { return false; }
  ConstFloats forward(const Pass& /*pass*/, ConstFloats in, Floats /*out*/) override { return in; }
  Floats backward(const Pass& /*pass*/, Floats gradient, Floats /*spare*/) override {
    return gradient;
  }
};

}  // namespace

std::unique_ptr<Layer> make_view(Shape shape) { return std::make_unique<View>(std::move(shape)); }

std::unique_ptr<Layer> make_flatten(const LayerSetup& setup, Layer* /*previous*/) {
  return make_view({size_of(setup.input)});
}

}  // namespace lockstep
