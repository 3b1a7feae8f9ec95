#pragma once

#include <functional>
#include <memory>

#include "src/model/parameters.h"
#include "src/model/spec.h"

namespace lockstep {

// Says that the flat gradient is final up to `end`.
using GradientReady = std::function<void(Index end)>;

// One trip of some samples through the model.
struct Pass {
  Stream& stream;
  Index samples = 0;
  bool training = false;
  Key key;                       // Of this step.
  Index first_sample = 0;        // Its place in the global batch.
  bool accumulate = false;       // Add to the parameters' gradients, in place of replacing them.
  GradientReady gradient_ready;  // May be empty.
};

// What a layer is built from.
struct LayerSetup {
  LayerArguments& arguments;
  const Shape& input;  // Of one sample.
  std::string name;
  Index number;  // Its place in the model.
};

class Layer {
 public:
  explicit Layer(Shape output) : output_shape_(std::move(output)) {}
  virtual ~Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  const Shape& output_shape() const { return output_shape_; }
  virtual std::vector<Parameter*> parameters() { return {}; }

  // Makes the calls to gradient_ready that a backward pass makes.
  virtual void announce_gradients(const GradientReady& /*ready*/) const {}

  // Offers the layer the activation that follows it. True if it will apply that itself.
  virtual bool absorb(ops::Activation /*activation*/) { return false; }

  // False for a layer whose output is its input.
  virtual bool needs_output() const { return true; }

  void set_precision(ops::Precision precision) { precision_ = precision; }

  // Returns the result, in `out` or `in`. Both stay as they are until the backward pass.
  virtual ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) = 0;

  // Takes the gradient of the output, and returns that of the input, in the same memory or in
  // `spare`. `spare` is empty if nothing needs it.
  virtual Floats backward(const Pass& pass, Floats gradient, Floats spare) = 0;

 protected:
  void multiply(const Pass& pass, ops::Matmul product) const {
    product.precision = precision_;
    pass.stream.run(product);
  }

 private:
  Shape output_shape_;
  ops::Precision precision_ = ops::Precision::kFp32;
};

// `previous` is null for the first layer.
using LayerFactory = std::unique_ptr<Layer> (*)(const LayerSetup& setup, Layer* previous);

std::unique_ptr<Layer> make_dense(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_dropout(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_flatten(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_gelu(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_relu(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_sigmoid(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_tanh(const LayerSetup& setup, Layer* previous);

// Passes values through unchanged, under the given shape.
std::unique_ptr<Layer> make_view(Shape shape);

}  // namespace lockstep
