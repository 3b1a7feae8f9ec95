#pragma once

#include "src/model/graph.h"

namespace lockstep {

// Lays a model's activations and their gradients out in one block of memory. Those that are never
// alive at the same time share it. All sizes are for one sample, and scale with their number.
struct MemoryPlan {
  struct Request {
    DType type = DType::kFp32;  // Of activations and gradients.
    DType output_type = DType::kFp32;
    bool pads_output = false;  // Its rows, and those of its gradient, get a padded_length.
    bool has_input = true;     // False where the first layer takes ids.
    // The first value that needs a gradient. Past the output: there is no backward pass.
    ValueId first_gradient = 0;
  };

  // A tensor's place.
  struct Slot {
    std::optional<size_t> buffer;
    DType type = DType::kFp32;
    Index rows = 0;
    Index columns = 0;
    Index padding = 0;  // After each row.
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
    // If the node changes a gradient that is still needed elsewhere, it first copies it from here.
    Slot shared_gradient;
    Slot grad_output;
    Slot grad_input;
    bool accumulate_grad_input = false;
    std::vector<Sum> sums;  // After its backward pass.
  };

  MemoryPlan() = default;
  MemoryPlan(const Graph& graph, const Request& request);

  // Of each value. Those with no buffer are the caller's input, which needs no copy in fp32.
  std::vector<Slot> values;
  std::vector<NodePlan> nodes;
  Slot output_gradient;
  Slot input_gradient;
  std::vector<Index> offsets;  // Of each buffer, in bytes.
  Index bytes = 0;
  Index unshared_bytes = 0;
};

}  // namespace lockstep
