#pragma once

#include "src/model/graph.h"

namespace lockstep {

// Lays a model's activations and their gradients out in one block of memory. Those that are never
// alive at the same time share it. All sizes are for one sample, and scale with their number.
struct MemoryPlan {
  struct Request {
    DType type = DType::kFp32;  // The type of activations and gradients.
    DType output_type = DType::kFp32;
    bool pads_output = false;  // Pad the rows of the output and its gradient to padded_length.
    bool has_input = true;     // False where the first layer takes ids.
    // The first value that needs a gradient. Above graph.output() for inference.
    ValueId first_gradient = 0;
  };

  // Which buffer holds a tensor, and its type and shape.
  struct Slot {
    std::optional<size_t> buffer;
    DType type = DType::kFp32;
    Index rows = 0;
    Index columns = 0;
    Index padding = 0;  // Elements after each row.
  };

  // Adds two gradients of a value that two nodes read.
  struct Sum {
    Slot left;
    Slot right;
    Slot out;
  };

  struct NodePlan {
    Slot pre_activation;
    std::vector<Slot> scratch;
    // Copied to grad_output first, if the node would overwrite a gradient that others need.
    Slot shared_gradient;
    Slot grad_output;
    Slot grad_input;
    bool accumulate_grad_input = false;
    std::vector<Sum> sums;  // These run after the node's backward pass.
  };

  MemoryPlan() = default;
  MemoryPlan(const Graph& graph, const Request& request);

  // Indexed by ValueId. A slot with no buffer is the caller's input, which needs no copy in fp32.
  std::vector<Slot> values;
  std::vector<NodePlan> nodes;
  Slot output_gradient;
  Slot input_gradient;
  std::vector<Index> offsets;  // Each buffer's offset, in bytes.
  Index bytes = 0;
  Index unshared_bytes = 0;
};

}  // namespace lockstep
