#pragma once

#include "src/checkpoint/saved_model.h"
#include "src/infer/sampling.h"

namespace lockstep {

struct GenerateSettings {
  std::string prompt;
  Index length = 0;
  Sampling sampling;
  Index seed = 0;
  io::Path logits;  // May be empty.
};

// Prints the prompt, and then each token as it is drawn, up to the end of the text.
void generate(const io::Path& path, const GenerateSettings& settings, Device& device);

}  // namespace lockstep
