#include "src/model/passes/int8.h"

#include "ops/base/error.h"

namespace lockstep {
namespace {

class Int8Layer : public Layer {
 public:
  Int8Layer(std::unique_ptr<Layer> original, const Int8Weights& weights, Device& device,
            Stream& stream)
      : Layer(original->traits()),
        original_(std::move(original)),
        codes_(device, std::ssize(weights.codes)),
        scales_(device, std::ssize(weights.scales)),
        input_code_(weights.input) {
    parameters_ = original_->parameters();
    stream.copy(weights.codes, codes_.span());
    stream.copy(weights.scales, scales_.span());
    stream.synchronize();
  }

  void forward(const LayerContext& context) override {
    context.run(ops::Int8Convolve{traits_.window, input_code_, context.input, codes_.span(),
                                  scales_.span(), context.output});
    if (!context.epilogue.empty())
      context.run(ops::Pointwise{context.output, context.output, context.epilogue});
  }

  void backward(const LayerContext& /*context*/) override {
    fail("an int8 layer cannot be trained.");
  }

 private:
  std::unique_ptr<Layer> original_;  // It owns the parameters, of which the bias is still used.
  Buffer<std::int8_t> codes_;
  Buffer<float> scales_;
  ops::ByteCode input_code_;
};

}  // namespace

bool is_quantizable(const Node& node) {
  const std::vector<Parameter*>& parameters = node.layer->parameters();
  return node.is(LayerKind::kProduct) && !parameters.empty() &&
         parameters.front()->shape.size() > 1 &&
         node.traits().window.patch() <= ops::kLongestInt8Patch;
}

void use_int8(Node& node, const Int8Weights& weights, Device& device, Stream& stream) {
  node.layer = std::make_unique<Int8Layer>(std::move(node.layer), weights, device, stream);
}

}  // namespace lockstep
