#pragma once

#include "ops/base/types.h"

namespace lockstep {

// From now on SIGUSR1, SIGTERM and SIGINT only set a flag. A second SIGINT ends the process.
void catch_stop_signals();
bool was_terminated();  // By SIGTERM, which is how a launcher ends a job.

// Says when a run must stop: at a signal, or before its time runs out.
class StopConditions {
 public:
  // `limit` is in seconds from now; 0 is none. It also heeds the end of a Slurm job.
  explicit StopConditions(double limit);

  // Call between steps. It leaves time for the longest step so far, a save, and some to spare.
  // The run may take `max_request_delay` more steps before all ranks hear of it.
  bool must_stop(double save_seconds, Index max_request_delay);

 private:
  double end_;
  Index calls_ = 0;
  double first_call_ = 0;
  double last_call_ = 0;
  double longest_step_ = 0;
};

}  // namespace lockstep
