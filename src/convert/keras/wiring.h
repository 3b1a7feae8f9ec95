#pragma once

#include "src/checkpoint/saved_json.h"

namespace lockstep {

// A layer in a chain. An Add has the two chains that it joins, and `shortcut` is the shorter one.
struct WiredLayer {
  size_t index = 0;  // In Keras's list of layers.
  std::vector<WiredLayer> branch;
  std::vector<WiredLayer> shortcut;
};

// Orders the layers of a Sequential or Functional model into a chain with nested residual blocks.
// Refuses any other graph. `outputs` is null for a Sequential model.
std::vector<WiredLayer> wire_keras_layers(const Json& layers, const Json& outputs);

}  // namespace lockstep
