#pragma once

#include "src/checkpoint/saved_run.h"
#include "src/train/settings.h"

// The rules for going on from a checkpoint. Functions that return text return notes for the user.
namespace lockstep {

// Refuses changes that would alter the result and that --allow-change does not name.
std::vector<std::string> check_changes(const SavedRun& saved, const SavedRun& now,
                                       const TrainSettings& settings);

// Whether the run keeps all of these settings or data files as they were.
bool unchanged(const SavedRun& saved, const SavedRun& now, const std::vector<std::string>& flags);

// The length of the whole run in steps, given where it stands.
Index total_steps(Index epochs, Index steps, Index batch, Index samples, const TrainState& state);

}  // namespace lockstep
