#include "ops/base/error.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// The memory plan aliases its output to its input, and their gradients too, so it does no work.
class View : public Layer {
 public:
  explicit View(Shape shape)
      : Layer({.kind = LayerKind::kView,
               .output = std::move(shape),
               .gradient_storage = GradientStorage::kSame}) {}

  void forward(const LayerContext& /*context*/) override {}
  void backward(const LayerContext& /*context*/) override {}
};

}  // namespace

std::unique_ptr<Layer> make_view(Shape shape) { return std::make_unique<View>(std::move(shape)); }

Layers make_flatten(const LayerSetup& setup) { return only(make_view({size_of(setup.input)})); }

Layers make_reshape(const LayerSetup& setup) {
  const Shape shape = setup.arguments.sizes("shape");
  if (shape.empty() || std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<>()) !=
                           static_cast<double>(size_of(setup.input)))
    refuse("it needs a shape, such as 28x28x1, with as many values as {}.",
           format_shape(setup.input));
  return only(make_view(shape));
}

}  // namespace lockstep
