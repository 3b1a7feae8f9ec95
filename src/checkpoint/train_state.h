#pragma once

#include "src/optim/loss_scale.h"

namespace lockstep {

// How far a run has come. With the StateDict, it is all that a resume needs.
struct TrainState {
  Index step = 0;  // Steps done, skipped ones included.
  Index epochs_done = 0;
  Index offset = 0;   // Samples done in the current epoch.
  Index updates = 0;  // Steps that the optimizer's state has seen.
  Index skipped = 0;
  Index skipped_in_a_row = 0;
  Index best_step = 0;  // 0: none yet.
  double best_loss = 0;
  Index validations_since_best = 0;
  LossScale loss_scale;

  bool is_best() const { return step > 0 && best_step == step; }
};

}  // namespace lockstep
