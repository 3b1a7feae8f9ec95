#pragma once

#include "src/optim/step_counters.h"

namespace lockstep {

// How far a run has come. With the StateDict, it is all that a resume needs.
struct TrainState : StepCounters {
  Index step = 0;  // Steps done, skipped ones included.
  Index epochs_done = 0;
  Index offset = 0;     // Samples done in the current epoch.
  Index best_step = 0;  // 0: none yet.
  double best_loss = 0;
  Index validations_since_best = 0;

  bool is_best() const { return step > 0 && best_step == step; }
};

}  // namespace lockstep
