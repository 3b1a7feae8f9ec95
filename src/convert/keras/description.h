#pragma once

#include <optional>

#include "src/model/loss.h"
#include "src/model/parameters.h"

namespace lockstep {

// A Keras model in Lockstep's terms.
struct KerasModel {
  // A layer that has weights. Keras stores no gain or bias that is switched off.
  struct Weighted {
    std::string name;
    bool has_gain = true;
    bool has_bias = true;
    bool is_1d = false;
    Index number_in_class = 0;  // In Keras's order, which mixes the two sides of a block.
    bool is_trainable = true;
  };

  std::string layers;
  Shape input;
  std::optional<LossKind> loss;  // The loss that its last activation implies.
  std::vector<Weighted> weighted;
  std::vector<std::string> notes;
};

// Refuses, by name, any layer that would not predict as it does in Keras. An `input` that is not
// empty overrides the input shape in the JSON.
KerasModel translate_keras(std::string_view json, const Shape& input);

}  // namespace lockstep
