#pragma once

#include "io/checkpoint.h"

namespace lockstep::io {

// The contents of a .h5, .weights.h5 or .keras file.
struct KerasFile {
  struct Layer {
    std::string name;
    std::vector<NamedArray> weights;
  };

  std::string name;
  std::string config;         // JSON. Empty if the file holds only weights.
  std::vector<Layer> layers;  // Only the layers that have weights.
  // Keras 3 names layers by class and count, and keeps no order across classes. Older files have
  // the user's names, in the model's order.
  bool is_named_by_class = false;
};

// A JSON description takes its weights from `weights`, or from a file beside it with its name.
KerasFile read_keras_file(const Path& path, const Path& weights = {});

}  // namespace lockstep::io
