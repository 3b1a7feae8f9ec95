#pragma once

#include "src/model/passes/memory_plan.h"

namespace lockstep {

// Runs a graph of layers forward and backward, in the memory that its plan gives them.
class Model {
 public:
  // Takes the arguments of build_graph, and no memory.
  Model(std::string_view text, const Shape& input, Index outputs, ConstIndices counts = {},
        const std::string& prefix = "");

  const Graph& graph() const { return graph_; }
  const std::vector<Node>& nodes() const { return graph_.nodes; }
  std::span<Node> nodes() { return graph_.nodes; }
  const Shape& output_shape() const { return graph_.shape_of(graph_.output()); }
  const std::string& spelled_out() const { return graph_.spelled; }
  bool has(std::string_view word) const;
  const Parameters& parameters() const { return parameters_; }
  Parameters& parameters() { return parameters_; }

  // Call these two before memory is counted or allocated. passes/freezing.h has the patterns.
  void freeze(const std::vector<std::string>& patterns);
  void set_precision(Precision precision) { precision_ = precision; }
  Precision precision() const { return precision_; }

  // Of the products that train on one sample. A multiply-add counts as two.
  double flops_per_sample() const;

  double activation_bytes(Index samples, bool training, bool shared = true) const;
  void allocate(Device& device, Stream& stream, const Capacity& capacity);
  // For a model inside a layer. Its parameters are that layer's, and its input gets a gradient.
  void allocate_as_part(Device& device, Stream& stream, const Capacity& capacity);
  // Frees the memory of the activations while `work` runs. Nothing may still be using it.
  void without_activations(Device& device, const std::function<void()>& work);

  // The inputs are fp32, or of the working type. The outputs are fp32, so that predictions keep
  // their digits, but for the logits of a vocabulary, which are often the largest tensor of all.
  ConstTensor forward(const Pass& pass, ConstTensor inputs);
  // Where the loss leaves the gradient of the outputs for `backward`. It may be over the outputs.
  Tensor output_gradient(Index samples) const { return tensor(plan_.output_gradient, samples); }
  // Returns the gradient of a part's inputs.
  ConstTensor backward(const Pass& pass);
  // Makes the calls to gradient_ready that a backward pass makes.
  void announce_gradients(const GradientReady& ready) const;

 private:
  void lay_out_parameters();
  MemoryPlan plan_memory(ValueId first_gradient) const;
  ValueId first_gradient(bool training) const;
  void allocate_layers(Device& device, Stream& stream, const Capacity& capacity, ValueId first);
  Tensor tensor(const MemoryPlan::Slot& slot, Index samples) const;
  ConstTensor value(ValueId id, Index samples) const;
  LayerContext context_of(size_t node, const Pass& pass);
  static void probe_gradients(const Node& node, const LayerContext& context);

  Graph graph_;
  bool predicts_tokens_;
  size_t first_trained_ = 0;  // The first node with parameters that are trained.
  Parameters parameters_;
  Precision precision_ = Precision::kFp32;
  MemoryPlan plan_;
  Index most_samples_ = 0;
  Buffer<std::byte> activations_;
  ConstTensor inputs_;           // Of the last forward pass.
  std::vector<Tensor> scratch_;  // Of the node at hand.
};

}  // namespace lockstep
