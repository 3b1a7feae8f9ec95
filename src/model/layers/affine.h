#pragma once

#include <utility>

#include "src/model/layer.h"

namespace lockstep {

// out[rows, units] = activation(in[rows, inputs] * weight + bias), where every axis but the last
// counts as rows. A convolution puts products of its own in place of the three here.
class Affine : public Layer {
 public:
  // Takes the argument bias.
  Affine(const LayerSetup& setup, Shape output, Shape weight);

  // The weight is then that matrix, transposed.
  void tie_to(const Parameter& table) { tied_ = &table; }

  std::vector<Parameter*> parameters() override;
  void announce_gradients(const GradientReady& ready) const override;
  bool absorb(ops::Activation activation) override { return finish_.absorb(activation); }
  Finish give_up_finish() override { return std::exchange(finish_, {}); }
  const Parameter* quantizable() const override;
  void use_int8(Device& device, Stream& stream, const Int8Weights& weights) override;
  MemoryUse memory_use() const override;
  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override;
  Floats backward(const Pass& pass, Floats gradient, Floats spare) override;

 protected:
  virtual ops::Window window() const { return {.channels = inputs_}; }
  virtual void find_output(const Pass& pass, Floats out);
  virtual void find_weight_gradient(const Pass& pass, ConstFloats slopes);
  virtual void find_input_gradient(const Pass& pass, ConstFloats slopes, Floats out);

  Index units() const { return output_shape().back(); }
  const Parameter& weight() const { return tied_ != nullptr ? *tied_ : weight_; }
  const Finish& finish() const { return finish_; }
  ConstFloats input() const { return in_; }

 private:
  Index rows() const { return std::ssize(in_) / inputs_; }

  Index inputs_;
  bool has_bias_;
  Parameter weight_;
  Parameter bias_;
  const Parameter* tied_ = nullptr;
  Finish finish_;
  Buffer<std::int8_t> codes_;
  Buffer<float> scales_;
  ops::ByteCode input_code_;
  ConstFloats in_;
  ConstFloats out_;
};

}  // namespace lockstep
