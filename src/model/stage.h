#pragma once

#include "src/model/layer.h"

namespace lockstep {

// A model is a flat list of these. A residual block is a fork, its branch and a join; a projection
// comes before the join, after a swap.
struct Stage {
  enum class Wiring {
    kLayer,
    kFork,  // Sets the values aside.
    kSwap,  // Goes on with those, and sets the present ones aside.
    kJoin,  // Adds what was set aside.
  };

  std::string name;     // residual_2/dense_1
  std::string spelled;  // dense(10, bias=true)
  std::unique_ptr<Layer> layer;
  Index input_size = 0;
  Wiring wiring = Wiring::kLayer;

  std::string_view kind() const { return std::string_view(spelled).substr(0, spelled.find('(')); }
};

struct BuiltStages {
  std::vector<Stage> stages;
  std::string spelled;  // The model, with every default.
};

// Keeps every later product of sizes inside 64 bits.
void check_size(const Shape& shape);

// Works out shapes, and refuses a layer that does not fit by its place.
BuiltStages build_stages(std::string_view text, const Shape& input, Index outputs,
                         ConstIndices counts, const std::string& prefix);

}  // namespace lockstep
