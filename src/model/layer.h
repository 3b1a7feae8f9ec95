#pragma once

#include <memory>

#include "src/model/pass.h"
#include "src/model/precision.h"

namespace lockstep {

// The sizes that a model allocates memory for.
struct Capacity {
  Index samples = 0;           // The most samples in a pass.
  Index batch = 0;             // The global batch size, or 0 if the model will not be trained.
  Index streams = 0;           // The number of sequences whose state is carried from step to step.
  Index cached_positions = 0;  // The length of the key/value cache. See Pass::position.
  std::optional<Index> micro_batch;  // The most samples in a training pass, if those are fewer.
  size_t recomputed_blocks = 0;      // The first so many blocks keep only their input.
  std::optional<Index> chunk_rows;   // The rows of logits at a time. Default: by their length.
  Partition partition;
};

// A layer's receptive field: which elements of a sample go into one element of its output.
enum class Reach {
  kElement,  // The one at the same index.
  kRow,      // Its row of the last axis, and perhaps earlier rows.
  kWindow,   // The pixels under LayerTraits::window.
  kSample,   // All of them.
};

// Where a layer's backward pass can write grad_input.
enum class GradientStorage {
  kSame,      // grad_input is grad_output, after the epilogue's backward pass.
  kAnywhere,  // In its own memory, or over grad_output.
  kApart,     // Only in its own memory.
};

// What follows a layer's own work: activation(result + bias). Fusion moves these between layers.
struct LayerEpilogue {
  const Parameter* bias = nullptr;
  ops::Activation activation = ops::Activation::kIdentity;

  bool activates() const { return activation != ops::Activation::kIdentity; }
};

// The layers that graph passes, such as fusion, treat specially.
enum class LayerKind {
  kOther,
  kView,       // Its output is its input, under another shape.
  kPointwise,  // It is only its epilogue.
  kProduct,    // A dense layer or a convolution.
  kMaxPool,
  kAveragePool,
  kBatchNorm,
  kLayerNorm,
  kLoss,
};

// All that the graph passes know about a layer. Shapes and counts are for one sample.
struct LayerTraits {
  // Memory that lasts from the forward pass to the backward one.
  struct Scratch {
    Index rows;
    Index columns;
    bool is_fp32 = false;  // fp32 even in mixed precision.
  };

  LayerKind kind = LayerKind::kOther;
  Shape output;
  Reach reach = Reach::kElement;
  ops::Window window;
  double multiply_adds = 0;           // In the matrix products of its forward pass.
  LayerEpilogue epilogue;             // Before fusion.
  const Parameter* weight = nullptr;  // A product's matrix, which may be another layer's.
  bool wants_16_bits = false;         // Libraries have fast kernels for it only in 16 bits.
  bool computes_loss = false;         // Its output is each row's loss, so nothing may follow it.

  bool keeps_input = false;  // The input is saved for the backward pass.
  bool keeps_output = false;
  bool may_overwrite_input = false;
  GradientStorage gradient_storage = GradientStorage::kApart;
  bool can_accumulate = false;  // It can add to an existing grad_input.
  std::vector<Scratch> scratch;

  std::vector<Named<Range>>
      parts;  // The columns of each projection, where a product joins several.
  bool has_adapter = false;
};

// One layer's tensors for one micro-batch. The memory plan decides where each one lies.
struct LayerContext {
  const Pass& pass;
  bool tf32 = false;
  // This is the micro-batch's second forward pass. It must give the same bits as the first, and
  // leave the layer's state as that one did.
  bool recomputes = false;
  ConstTensor input;
  Tensor output;
  std::span<const Tensor> scratch;
  ops::Epilogue epilogue;
  ConstTensor working_bias;  // epilogue.bias in 16 bits, for cuBLASLt. May be empty.
  // For a layer norm with a fused residual add: it must first store input + residual in `sum`.
  ConstTensor residual;
  Tensor sum;

  // The rest is for the backward pass, in which the tensors above are empty unless they are kept.
  Tensor grad_output;
  Tensor grad_input;  // Empty if nothing needs it.
  bool accumulate_grad_input = false;
  Tensor grad_bias;  // The gradient of the epilogue's bias.

  void run(const Op& op) const { pass.stream.run(op); }
  void multiply(ops::Matmul product) const;
  ops::ActivationBackward activation_backward() const;
  // Backpropagates grad_output through the epilogue in place, and computes grad_bias.
  void epilogue_backward() const;
};

class Layer {
 public:
  explicit Layer(LayerTraits traits) : traits_(std::move(traits)) {}
  virtual ~Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  // Allocates what the memory plan cannot hold, such as state that outlasts a micro-batch.
  virtual void allocate(Device& /*device*/, Stream& /*stream*/, const Capacity& /*capacity*/,
                        Precision /*precision*/) {}
  virtual void forward(const LayerContext& context) = 0;
  virtual void backward(const LayerContext& context) = 0;

  const LayerTraits& traits() const { return traits_; }
  const Shape& output_shape() const { return traits_.output; }
  const std::vector<Parameter*>& parameters() const { return parameters_; }
  // The recurrent state, (2, streams, N), that it carries from step to step. May be empty.
  Floats carried() const { return carried_.span(); }

  // Reports that the gradients of its matrices are final. `backward` calls this as early as it can,
  // so that communication overlaps the rest of the backward pass.
  void announce_gradients(const GradientReady& ready) const;

 protected:
  LayerTraits traits_;
  std::vector<Parameter*> parameters_;
  std::vector<const Parameter*> announced_;
  Buffer<float> carried_;
};

}  // namespace lockstep
