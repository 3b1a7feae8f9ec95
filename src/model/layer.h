#pragma once

#include <memory>

#include "src/model/finish.h"
#include "src/model/spec.h"

namespace lockstep {

// What a model must have room for.
struct Capacity {
  Index samples = 0;  // In a pass.
  Index batch = 0;    // Over all ranks. 0: it will not be trained.
  Index streams = 0;  // Whose state is carried from step to step.
};

// What the plan of a model's memory must know about a layer.
struct MemoryUse {
  bool is_view = false;      // Its output is its input.
  bool keeps_input = false;  // The backward pass reads it.
  bool keeps_output = false;
  bool may_overwrite_input = false;
  bool gradient_in_place = false;  // The backward pass needs no spare memory.
};

// Uniform values within this have GPT-2's deviation of 0.02.
constexpr float kTransformerBound = 0.035F;

// In host memory.
struct Int8Weights {
  std::vector<std::int8_t> codes;
  std::vector<float> scales;  // For each unit: the step of its weights times that of the input.
  ops::ByteCode input;
};

class Layer;

// What a layer is built from.
struct LayerSetup {
  LayerArguments& arguments;
  const Shape& input;  // Of one sample.
  std::string name;
  Index number;            // Its place in the model.
  ConstIndices counts;     // Of each token of the vocabulary, if there is one.
  Layer* first = nullptr;  // Of the model. Null for that layer itself.
};

class Layer {
 public:
  explicit Layer(Shape output) : output_shape_(std::move(output)) {}
  virtual ~Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  const Shape& output_shape() const { return output_shape_; }
  virtual std::vector<Parameter*> parameters() { return {}; }

  // For memory beyond the parameters and the output. The first counts values.
  virtual Index scratch_of_a_sample() const { return 0; }
  virtual void allocate(Device& /*device*/, Stream& /*stream*/, const Capacity& /*capacity*/) {}

  // Adds the rows that these tokens touch to the `rows` of its tables.
  virtual void want_rows(const Tokens& /*tokens*/) {}
  // [2, streams, N] values that it carries from step to step, or none.
  virtual Floats carried() const { return {}; }
  // After a step that stood, with the gradient summed over all its samples.
  virtual void after_step(Stream& /*stream*/, ConstFloats /*summed_gradient*/, Index /*samples*/) {}
  // Of each token at one row, after a forward pass with no labels. For a layer that works out the
  // loss.
  virtual std::vector<double> log_probabilities(Device& /*device*/, Stream& /*stream*/,
                                                Index /*row*/) {
    return {};
  }

  // Makes the calls to gradient_ready that a backward pass makes.
  virtual void announce_gradients(const GradientReady& /*ready*/) const {}

  // Offers the layer the activation that follows it. True if it will apply that itself.
  virtual bool absorb(ops::Activation /*activation*/) { return false; }

  // Leaves its bias and its absorbed activation to the layer that follows.
  virtual Finish give_up_finish() { return {}; }

  virtual MemoryUse memory_use() const = 0;

  // An embedding makes its table dense and returns it, once. Whoever takes it sets its gradient.
  virtual const Parameter* share_table() { return nullptr; }

  // A dense or convolution layer returns its own weights, and can run in int8 in their place.
  virtual const Parameter* quantizable() const { return nullptr; }
  virtual void use_int8(Device& /*device*/, Stream& /*stream*/, const Int8Weights& /*weights*/) {}

  // Whether the output at one place of a text depends on later places.
  virtual bool sees_ahead() const { return false; }

  void set_precision(ops::Precision precision) { precision_ = precision; }

  // Returns the result: `out`, or for a view `in`.
  virtual ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) = 0;

  // Takes the gradient of the output, and returns that of the input, in the same memory or in
  // `spare`. `spare` is empty if nothing needs it.
  virtual Floats backward(const Pass& pass, Floats gradient, Floats spare) = 0;

 protected:
  ops::Precision precision() const { return precision_; }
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

std::unique_ptr<Layer> make_avgpool(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_batchnorm(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_conv(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_dense(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_dropout(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_embedding(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_flatten(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_gelu(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_globalpool(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_layernorm(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_lstm(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_maxpool(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_positions(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_relu(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_reshape(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_sigmoid(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_softmax_forest(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_softmax_tree(const LayerSetup& setup, Layer* previous);
std::unique_ptr<Layer> make_tanh(const LayerSetup& setup, Layer* previous);

// The part between attention's two dense layers. `shape` is that of its output.
std::unique_ptr<Layer> make_attention(const Shape& shape, Index heads, bool causal);

// Passes values through unchanged, under the given shape. It may stand for an activation that
// `absorber` applies.
std::unique_ptr<Layer> make_view(Shape shape, Layer* absorber = nullptr);

}  // namespace lockstep
