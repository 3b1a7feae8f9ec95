#pragma once

#include "src/train/flags.h"

namespace lockstep {

// Sets up a run, or resumes the one in --out, and trains it. Every rank calls this.
ExitStatus train(Job& job, TrainFlags& flags);

}  // namespace lockstep
