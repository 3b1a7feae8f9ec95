#include "ops/base/error.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Padding is im2col with a window of one pixel, which finds zeros past the edge.
class ZeroPad : public Layer {
 public:
  explicit ZeroPad(const ops::Window& window)
      : Layer({.output = {window.down.out, window.across.out, window.channels},
               .reach = Reach::kWindow,
               .window = window,
               .can_accumulate = true}) {}

  void forward(const LayerContext& context) override {
    move(context, false, context.input, context.output);
  }

  void backward(const LayerContext& context) override {
    const Tensor gradient = context.grad_input;
    if (!context.accumulate_grad_input)
      context.pass.stream.zero(
          Bytes(gradient.data, gradient.address(gradient.rows - 1, gradient.columns)));
    move(context, true, context.grad_output, gradient);
  }

 private:
  void move(const LayerContext& context, bool backward, ConstTensor from, Tensor to) const {
    const ops::Window& window = traits_.window;
    context.run(ops::Patches{backward,
                             window,
                             {0, context.pass.samples * window.pixels_out()},
                             from.with_columns(window.channels),
                             to.with_columns(window.channels)});
  }
};

}  // namespace

Layers make_zeropad(const LayerSetup& setup) {
  const Shape& image = setup.input;
  if (image.size() != 3)
    refuse("it takes images of shape [height, width, channels], not {}.", format_shape(image));
  const auto slide = [&](Index length, const char* first, const char* last) {
    const Index before = setup.arguments.whole(first, 0, 0);
    return ops::Slide{
        .in = length, .out = before + length + setup.arguments.whole(last, 0, 0), .pad = before};
  };
  return only(std::make_unique<ZeroPad>(
      ops::Window{slide(image[0], "top", "bottom"), slide(image[1], "left", "right"), image[2]}));
}

}  // namespace lockstep
