#pragma once

#include <vector>

#include "ops/base/types.h"

namespace lockstep {

// They apply in this order, as in transformers.
struct Sampling {
  double temperature = 0;
  Index top_k = 0;  // 0: all.
  double top_p = 1;

  // `uniform` is a random number in [0, 1).
  Index draw(const std::vector<double>& scores, double uniform) const;
};

}  // namespace lockstep
