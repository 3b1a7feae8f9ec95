#pragma once

#include <memory>

#include "src/model/pass.h"
#include "src/model/precision.h"

namespace lockstep {

// What a model must have room for.
struct Capacity {
  Index samples = 0;  // In a pass.
  Index batch = 0;    // Over all ranks. 0: it will not be trained.
  Index streams = 0;  // Whose state is carried from step to step.
};

// Which values of a sample's input go into one value of its output.
enum class Reach {
  kElement,  // The one in the same place.
  kRow,      // Its row of the last axis, and perhaps earlier rows.
  kWindow,   // The pixels under LayerTraits::window.
  kSample,   // All of them.
};

// Where a backward pass can put the gradient of its input.
enum class GradientPlace {
  kSame,      // It is the gradient of the output, once that has gone back through the epilogue.
  kAnywhere,  // In other memory, or over the gradient of the output.
  kApart,     // Only in other memory.
};

// What follows a layer's own work: activation(result + bias). Fusion moves these between layers.
struct LayerEpilogue {
  const Parameter* bias = nullptr;
  ops::Activation activation = ops::Activation::kIdentity;

  bool activates() const { return activation != ops::Activation::kIdentity; }
};

// The layers that a pass treats in a way of their own.
enum class LayerKind {
  kOther,
  kView,       // Its output is its input, under another shape.
  kPointwise,  // It is only its epilogue.
  kProduct,    // A dense layer or a convolution.
  kMaxPool,
  kAveragePool,
  kBatchNorm,
  kLayerNorm,
};

// All that the passes over a model know about a layer. Shapes and counts are for one sample.
struct LayerTraits {
  // Memory that lasts from the forward pass to the backward one.
  struct Scratch {
    Index rows;
    Index columns;
    bool is_fp32 = false;  // Whatever the precision.
  };

  LayerKind kind = LayerKind::kOther;
  Shape output;
  Reach reach = Reach::kElement;
  ops::Window window;
  double multiply_adds = 0;  // In the products of its forward pass.
  LayerEpilogue epilogue;    // Before fusion.

  bool keeps_input = false;  // The backward pass reads it.
  bool keeps_output = false;
  bool may_overwrite_input = false;
  GradientPlace gradient_place = GradientPlace::kApart;
  bool can_accumulate = false;  // It can add the gradient of its input to one that is there.
  std::vector<Scratch> scratch;
  Index own_bytes = 0;  // That `allocate` takes.
};

// What one layer works on in one pass. The memory plan decides where each tensor lies.
struct LayerContext {
  const Pass& pass;
  bool tf32 = false;
  ConstTensor input;
  Tensor output;
  std::span<const Tensor> scratch;
  ops::Epilogue epilogue;
  ConstTensor working_bias;  // As in ops::Matmul.
  // For a layer norm that took over a residual add: it must first store input + residual in `sum`.
  ConstTensor residual;
  Tensor sum;

  // The rest is for the backward pass.
  Tensor grad_output;
  Tensor grad_input;  // Empty if nothing needs it.
  bool accumulate_grad_input = false;
  Tensor grad_bias;  // Of the epilogue.

  void run(const Op& op) const { pass.stream.run(op); }
  void multiply(ops::Matmul product) const;
  ops::ActivationBackward activation_backward() const;
  // Takes grad_output back through the epilogue in place, and finds the gradient of its bias.
  void epilogue_backward() const;
};

class Layer {
 public:
  explicit Layer(LayerTraits traits) : traits_(std::move(traits)) {}
  virtual ~Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  // For memory that the plan cannot hold, such as state that outlasts a pass.
  virtual void allocate(Device& /*device*/, Stream& /*stream*/, const Capacity& /*capacity*/,
                        Precision /*precision*/) {}
  virtual void forward(const LayerContext& context) = 0;
  virtual void backward(const LayerContext& context) = 0;

  const LayerTraits& traits() const { return traits_; }
  const Shape& output_shape() const { return traits_.output; }
  const std::vector<Parameter*>& parameters() const { return parameters_; }
  // (2, streams, N) values that it carries from step to step, or none.
  Floats carried() const { return carried_.span(); }

  // Says that the gradients of its matrices are final. A backward pass calls this as early as it
  // can, so that they travel while it goes on.
  void announce_gradients(const GradientReady& ready) const;

 protected:
  LayerTraits traits_;
  std::vector<Parameter*> parameters_;
  std::vector<const Parameter*> announced_;
  Buffer<float> carried_;
};

}  // namespace lockstep
