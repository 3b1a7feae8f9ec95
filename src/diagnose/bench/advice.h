#pragma once

#include "src/diagnose/bench/measure.h"

namespace lockstep::bench {

struct Advice {
  std::string flags;
  std::string reason;
};

// Goes by the largest size, which should be near that of the model.
Advice advise(const std::vector<Result>& results);
// `step_seconds` is the time of a step's arithmetic on one rank.
Advice advise_local_steps(const std::vector<Result>& results, double step_seconds, int workers,
                          double round_trip);

}  // namespace lockstep::bench
