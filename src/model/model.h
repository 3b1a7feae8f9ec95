#pragma once

#include "src/model/passes/adapters.h"
#include "src/model/passes/memory_plan.h"

namespace lockstep {

// Compiles a graph of layers to programs, and runs them in the memory that their plans give them.
class Model {
 public:
  // Takes the arguments of build_graph, and no memory.
  Model(std::string_view text, const Shape& input, Index outputs, ConstIndices counts = {},
        const std::string& prefix = "");

  const Graph& graph() const { return graph_; }
  const std::vector<Node>& nodes() const { return graph_.nodes; }
  std::span<Node> nodes() { return graph_.nodes; }
  const Shape& output_shape() const { return graph_.shape_of(graph_.output()); }
  const std::string& canonical_spec() const { return graph_.canonical_spec; }
  bool has(std::string_view word) const;
  // Whether it predicts tokens, and attention alone looks at other positions.
  bool is_transformer() const;
  const Parameters& parameters() const { return parameters_; }
  Parameters& parameters() { return parameters_; }

  // Call these before memory is counted or allocated. passes/freezing.h has the patterns.
  void freeze(const std::vector<std::string>& patterns);
  void add_adapters(const AdapterSettings& settings);  // It freezes all else.
  void freeze_all();
  void add_loss(LossSettings settings);
  void set_precision(Precision precision) { precision_ = precision; }
  Precision precision() const { return precision_; }

  // Of the products that train on one sample. A multiply-add counts as two.
  double flops_per_sample() const;

  // The memory of the tensors that the programs name.
  Index activation_bytes(const Device& device, const Capacity& capacity) const;
  void allocate(Device& device, Stream& stream, const Capacity& capacity);
  // For a model inside a layer. Its parameters are that layer's, and its input gets a gradient.
  void allocate_as_part(Device& device, Stream& stream, const Capacity& capacity);

  // Runs the layers and the loss. The inputs are fp32, or of the working type. The outputs are
  // fp32, so that predictions keep their digits, but for the logits of a vocabulary. A model with a
  // loss returns none in training, and never those logits.
  ConstTensor forward(const Pass& pass, ConstTensor inputs);
  // In a model with no loss, the caller leaves the gradient of the outputs here for `backward`. It
  // may be over the outputs.
  Tensor output_gradient(const Pass& pass) const;
  // Returns the gradient of a part's inputs.
  ConstTensor backward(const Pass& pass);
  // Makes the calls to gradient_ready that a backward pass makes.
  void announce_gradients(const GradientReady& ready) const;

 private:
  using Goal = CompileOptions::Goal;

  struct Executable {
    Program program;
    MemoryPlan memory;
    Index chunk_rows = 0;
  };

  void lay_out_parameters();
  Executable build(Goal goal, const Device& device, const Capacity& capacity) const;
  void allocate_layers(Device& device, Stream& stream, const Capacity& capacity, Goal training);
  const Executable& executable(const Pass& pass) const {
    return pass.training ? training_ : inference_;
  }
  Tensor tensor(const TensorSlot& slot, const Pass& pass) const;
  ConstTensor readable(const TensorSlot& slot, const Pass& pass) const;
  LayerContext context_of(const Instruction& instruction, const Pass& pass);
  void run(Range instructions, const Pass& pass);
  void run_layer(const Instruction& instruction, const Pass& pass);
  void run_loss_in_chunks(const Pass& pass);

  Graph graph_;
  bool predicts_tokens_;
  Parameters parameters_;
  Precision precision_ = Precision::kFp32;
  Executable training_;
  Executable inference_;
  Buffer<std::byte> activations_;  // The two programs take turns in it.
  ConstTensor inputs_;             // Of the last forward pass.
  std::vector<Tensor> scratch_;    // Of the instruction at hand.
};

}  // namespace lockstep
