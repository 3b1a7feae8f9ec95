#pragma once

#include "src/model/stage.h"

namespace lockstep {

// Lays a model's activations and their gradients out in one buffer. Those that are never alive at
// the same time share memory. All places are for one sample, and scale with the number of samples.
struct MemoryPlan {
  // Plans a backward pass down to stage `first_trained`, which may be past the last.
  MemoryPlan(const std::vector<Stage>& stages, size_t first_trained);
  MemoryPlan() = default;

  struct Places {
    Range output;
    Range input_gradient;  // Empty where the stage works on the gradient that it is given.
  };

  std::vector<Places> of_stage;
  Range output_gradient;
  Index size = 0;
  Index unshared_size = 0;
};

}  // namespace lockstep
