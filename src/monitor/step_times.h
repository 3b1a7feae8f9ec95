#pragma once

#include <array>

#include "ops/base/text.h"

namespace lockstep {

// Seconds on one rank's host, summed over its steps.
struct StepTimes {
  double compute = 0;  // With as much of the exchange as overlaps it.
  double data = 0;
  double waiting = 0;  // For the rest of the exchange, and for slower ranks.
  double update = 0;
};

inline constexpr std::array<Named<double StepTimes::*>, 4> kStepParts{
    {{"compute", &StepTimes::compute},
     {"data", &StepTimes::data},
     {"waiting", &StepTimes::waiting},
     {"update", &StepTimes::update}}};

}  // namespace lockstep
