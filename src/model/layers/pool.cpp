#include "ops/error.h"
#include "src/model/window.h"

namespace lockstep {
namespace {

class PoolLayer : public Layer {
 public:
  PoolLayer(Shape output, const ops::Window& window, bool largest, Finish finish = {})
      : Layer(std::move(output)), window_(window), largest_(largest), finish_(finish) {}

  bool absorb(ops::Activation activation) override { return finish_.absorb(activation); }
  MemoryUse memory_use() const override { return {.keeps_output = finish_.keeps_output()}; }
  Index scratch_of_a_sample() const override { return largest_ ? size_of(output_shape()) : 0; }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& capacity) override {
    choices_ = {device, capacity.samples * scratch_of_a_sample()};
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    pass.stream.run(ops::Pool{false, window_, in, out, choices_.span()});
    finish_.forward(pass, out, window_.channels);
    out_ = out;
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats spare) override {
    finish_.backward(pass, out_, gradient);
    pass.stream.run(ops::Pool{true, window_, gradient, spare, choices_.span()});
    return spare;
  }

 private:
  ops::Window window_;
  bool largest_;
  Finish finish_;
  Buffer<float> choices_;
  ConstFloats out_;
};

std::unique_ptr<Layer> make_pool(const LayerSetup& setup, bool largest, Finish finish = {}) {
  const ops::Window window = window_of(setup, true);
  return std::make_unique<PoolLayer>(Shape{window.down.out, window.across.out, window.channels},
                                     window, largest, finish);
}

}  // namespace

std::unique_ptr<Layer> make_maxpool(const LayerSetup& setup, Layer* previous) {
  // With two axes, the units of a dense layer would be the pixels of a line.
  const bool units_are_channels = previous != nullptr && setup.input.size() == 3;
  return make_pool(setup, true, units_are_channels ? previous->give_up_finish() : Finish{});
}

std::unique_ptr<Layer> make_avgpool(const LayerSetup& setup, Layer* /*previous*/) {
  return make_pool(setup, false);
}

std::unique_ptr<Layer> make_globalpool(const LayerSetup& setup, Layer* /*previous*/) {
  if (setup.input.size() < 2)
    refuse("it pools all axes but the last, and samples of shape {} have no other.",
           format_shape(setup.input));
  const Index channels = setup.input.back();
  const Index pixels = size_of(setup.input) / channels;
  return std::make_unique<PoolLayer>(Shape{channels},
                                     ops::Window{{}, {.in = pixels, .size = pixels}, channels},
                                     setup.arguments.boolean("max", false));
}

}  // namespace lockstep
