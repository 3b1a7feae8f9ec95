#pragma once

#include <functional>

#include "src/model/loss.h"
#include "src/model/parameters.h"

namespace lockstep {

// Says that the gradient of a table is final, or the flat gradient up to the end of a matrix.
using GradientReady = std::function<void(const Parameter&)>;

// What decides the shapes of a pass's ops.
struct PassShape {
  Index samples = 0;
  bool training = false;
  bool accumulate = false;

  auto operator<=>(const PassShape&) const = default;
};

// One trip of some samples through the model.
struct Pass {
  using Watcher = std::function<void(const std::string&, ConstTensor)>;

  Stream& stream;
  Index samples = 0;
  bool training = false;
  Key key;                       // Of this step.
  Index first_sample = 0;        // Its place in the global batch.
  bool accumulate = false;       // Add to the parameters' gradients, in place of replacing them.
  GradientReady gradient_ready;  // May be empty.
  Tokens tokens;
  bool continues = false;    // Each sample goes on from the one in its place in the last batch.
  float gradient_scale = 1;  // For a layer that works out the loss.
  // If not empty, it is shown each layer's output and each gradient, with their names.
  Watcher probe;
  // Likewise for each layer's input, with the layer's name.
  Watcher watch_input;
};

}  // namespace lockstep
