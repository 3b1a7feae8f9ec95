#pragma once

#include "src/sync/sync.h"
#include "src/train/train_data.h"

namespace lockstep {

// What a run prints before its first step: the data, the model, its memory and its exchange.
std::string overview_of_run(const TrainSettings& settings, const TrainData& data,
                            const Model& model, const std::string& memory, const Sync& sync);

// The operations and bytes of one step, and of all that are left.
std::string cost_of_run(const Model& model, const Sync& sync, Index batch, Index steps_left);

}  // namespace lockstep
