#include "ops/base/error.h"
#include "src/model/layers/layers.h"
#include "src/model/window.h"

namespace lockstep {
namespace {

constexpr Index kLargestWholeBf16 = 256;

class PoolLayer : public Layer {
 public:
  PoolLayer(Shape output, const ops::Window& window, bool largest)
      : Layer({.kind = largest ? LayerKind::kMaxPool : LayerKind::kAveragePool,
               .output = std::move(output),
               .reach = Reach::kWindow,
               .window = window}) {
    if (largest)
      traits_.scratch = {{window.pixels_out(), window.channels, window.taps() > kLargestWholeBf16}};
  }

  void forward(const LayerContext& context) override {
    context.run(ops::Pool{false, traits_.window, context.input.with_columns(channels()),
                          context.output, choices(context), context.epilogue});
  }

  void backward(const LayerContext& context) override {
    context.epilogue_backward();
    context.run(ops::Pool{true, traits_.window, context.grad_output,
                          context.grad_input.with_columns(channels()), choices(context)});
  }

 private:
  Index channels() const { return traits_.window.channels; }
  static Tensor choices(const LayerContext& context) {
    return context.scratch.empty() ? Tensor() : context.scratch[0];
  }
};

Layers make_pool(const LayerSetup& setup, bool largest) {
  const ops::Window window = window_of(setup, true);
  return only(std::make_unique<PoolLayer>(
      Shape{window.down.out, window.across.out, window.channels}, window, largest));
}

}  // namespace

Layers make_maxpool(const LayerSetup& setup) { return make_pool(setup, true); }
Layers make_avgpool(const LayerSetup& setup) { return make_pool(setup, false); }

Layers make_globalpool(const LayerSetup& setup) {
  if (setup.input.size() < 2)
    refuse("it pools all axes but the last, and samples of shape {} have no other.",
           format_shape(setup.input));
  const Index channels = setup.input.back();
  const Index pixels = size_of(setup.input) / channels;
  return only(std::make_unique<PoolLayer>(Shape{channels},
                                          ops::Window{{}, {.in = pixels, .size = pixels}, channels},
                                          setup.arguments.boolean("max", false)));
}

}  // namespace lockstep
