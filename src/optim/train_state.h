#pragma once

#include "src/optim/loss_scale.h"

namespace lockstep {

// The counters of one optimizer.
struct StepCounters {
  Index updates = 0;  // Steps that its state has seen.
  Index skipped = 0;
  Index skipped_in_a_row = 0;
  LossScale loss_scale;
};

// How far a run has come. With the StateDict, it is all that a resume needs.
struct TrainState : StepCounters {
  Index step = 0;  // Steps done, skipped ones included.
  Index epochs_done = 0;
  Index offset = 0;     // Samples done in the current epoch.
  Index best_step = 0;  // 0: none yet.
  double best_loss = 0;
  Index validations_since_best = 0;
  // The run ended in the middle of a round of local steps. The model has one more average than the
  // global weights, from which a longer run goes on.
  bool has_final_average = false;
  bool owes_validation = false;  // That of this step failed, so the next start makes up for it.

  bool is_best() const { return step > 0 && best_step == step; }
  // Whether it belongs in best.h5. Until a validation ranks them, the last weights count as the
  // best.
  bool stands_as_best() const { return best_step == 0 || is_best(); }
};

}  // namespace lockstep
