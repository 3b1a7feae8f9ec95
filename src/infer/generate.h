#pragma once

#include "src/checkpoint/saved_model.h"

namespace lockstep {

struct GenerateSettings {
  std::string prompt;
  Index length = 0;
  double temperature = 0;
  Index top_k = 0;
  Index seed = 0;
};

// Prints the prompt, and then each token as it is drawn.
void generate(const io::Checkpoint& checkpoint, const GenerateSettings& settings, Device& device);

}  // namespace lockstep
