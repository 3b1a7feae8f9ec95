#pragma once

#include <vector>

#include "src/data/task.h"
#include "src/job/flags.h"

namespace lockstep {

// They apply in this order, as in transformers.
struct Sampling {
  double temperature = 0;
  Index top_k = 0;  // 0: all.
  double top_p = 1;
  double repetition_penalty = 1;  // It comes before those.
  Index seed = 0;

  void add_flags(cli::Flags& flags);
  // Takes what the user has not given from the model's generation_config.json. Returns notes.
  std::vector<std::string> follow(const Task& task, const cli::Flags& flags);
  void penalize(std::vector<double>& scores, const std::vector<Index>& text) const;
  // `uniform` is a random number in [0, 1).
  Index draw(const std::vector<double>& scores, double uniform) const;
};

}  // namespace lockstep
