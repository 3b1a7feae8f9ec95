#include "src/model/layers/affine.h"

#include <cmath>

#include "ops/error.h"

namespace lockstep {

Affine::Affine(const LayerSetup& setup, Shape output, Shape weight)
    : Layer(std::move(output)),
      inputs_(size_of({weight.begin(), weight.end() - 1})),
      has_bias_(setup.arguments.boolean("bias", true)),
      weight_{setup.name + "/weight", std::move(weight),
              1 / std::sqrt(static_cast<float>(inputs_))},
      bias_{setup.name + "/bias", {units()}},
      finish_{has_bias_ ? &bias_ : nullptr} {}

std::vector<Parameter*> Affine::parameters() {
  std::vector<Parameter*> own;
  if (tied_ == nullptr) own.push_back(&weight_);
  if (has_bias_) own.push_back(&bias_);
  return own;
}

void Affine::announce_gradients(const GradientReady& ready) const {
  if (tied_ == nullptr) ready(weight_);
}

const Parameter* Affine::quantizable() const {
  return tied_ == nullptr && inputs_ <= ops::kLongestInt8Patch ? &weight_ : nullptr;
}

void Affine::use_int8(Device& device, Stream& stream, const Int8Weights& weights) {
  codes_ = {device, std::ssize(weights.codes)};
  scales_ = {device, units()};
  input_code_ = weights.input;
  stream.copy(weights.codes, codes_.span());
  stream.copy(weights.scales, scales_.span());
  stream.synchronize();
}

MemoryUse Affine::memory_use() const {
  return {.keeps_input = true, .keeps_output = finish_.keeps_output()};
}

ConstFloats Affine::forward(const Pass& pass, ConstFloats in, Floats out) {
  in_ = in;
  out_ = out;
  if (codes_.size() == 0) {
    find_output(pass, out);
  } else {
    pass.stream.run(
        ops::Int8Convolve{window(), input_code_, in, codes_.span(), scales_.span(), out});
    finish_.forward(pass, out, units());
  }
  return out;
}

Floats Affine::backward(const Pass& pass, Floats gradient, Floats spare) {
  finish_.backward(pass, out_, gradient);
  find_weight_gradient(pass, gradient);
  if (pass.gradient_ready) announce_gradients(pass.gradient_ready);
  if (!spare.empty()) find_input_gradient(pass, gradient, spare);
  return spare;
}

void Affine::find_output(const Pass& pass, Floats out) {
  multiply(pass, {{in_}, {weight().values, tied_ != nullptr}, out, rows(), units(), inputs_});
  finish_.forward(pass, out, units());
}

void Affine::find_weight_gradient(const Pass& pass, ConstFloats slopes) {
  if (tied_ != nullptr)
    return multiply(
        pass, {{slopes, true}, {in_}, tied_->gradient, units(), inputs_, rows(), pass.accumulate});
  multiply(pass,
           {{in_, true}, {slopes}, weight_.gradient, inputs_, units(), rows(), pass.accumulate});
}

void Affine::find_input_gradient(const Pass& pass, ConstFloats slopes, Floats out) {
  multiply(pass, {{slopes}, {weight().values, tied_ == nullptr}, out, rows(), inputs_, units()});
}

std::unique_ptr<Layer> make_dense(const LayerSetup& setup, Layer* /*previous*/) {
  const Index units = setup.arguments.size("units");
  auto layer = std::make_unique<Affine>(setup, with_last_axis(setup.input, units),
                                        Shape{setup.input.back(), units});
  if (!setup.arguments.option("tied")) return layer;
  const Parameter* table = setup.first != nullptr ? setup.first->share_table() : nullptr;
  if (table == nullptr)
    refuse("tied needs a model that starts with embedding, and can be used once.");
  if (table->shape != Shape{units, setup.input.back()}) {
    refuse("to share the embedding's weights it must turn {} values into {}, not {} into {}.",
           table->shape[1], table->shape[0], setup.input.back(), units);
  }
  layer->tie_to(*table);
  return layer;
}

}  // namespace lockstep
