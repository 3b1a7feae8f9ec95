#include "src/model/passes/int8.h"

#include "ops/base/error.h"

namespace lockstep {
namespace {

class Int8Layer : public Layer {
 public:
  explicit Int8Layer(std::unique_ptr<Layer> original)
      : Layer(original->traits()), original_(std::move(original)) {
    parameters_.assign(original_->parameters().begin() + 1, original_->parameters().end());
  }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& /*capacity*/,
                Precision /*precision*/) override {
    codes_ = {device, size_of(traits_.weight->shape)};
    scales_ = {device, traits_.weight->shape.back()};
  }

  void load(const Int8Weights& weights, Stream& stream) {
    input_code_ = weights.input;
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

void use_int8(Node& node) { node.layer = std::make_unique<Int8Layer>(std::move(node.layer)); }

bool is_int8(const Node& node) {
  return dynamic_cast<const Int8Layer*>(node.layer.get()) != nullptr;
}

void load_int8(const Node& node, const Int8Weights& weights, Stream& stream) {
  dynamic_cast<Int8Layer&>(*node.layer).load(weights, stream);
}

}  // namespace lockstep
