#pragma once

#include "src/train/settings.h"

namespace lockstep {

// Sets up a run, or resumes the one in --out, and trains it. Every rank calls this. `flags` must be
// bound to `settings`.
ExitStatus train(Job& job, const cli::Flags& flags, TrainSettings& settings);

}  // namespace lockstep
