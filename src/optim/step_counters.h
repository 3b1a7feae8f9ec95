#pragma once

#include "src/optim/loss_scale.h"

namespace lockstep {

// What the steps of one optimizer have come to.
struct StepCounters {
  Index updates = 0;  // Steps that its state has seen.
  Index skipped = 0;
  Index skipped_in_a_row = 0;
  LossScale loss_scale;
};

}  // namespace lockstep
