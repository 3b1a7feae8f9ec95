#pragma once

#include "src/train/memory.h"
#include "src/train/trainer.h"

namespace lockstep {

// What is left of a run.
struct Remaining {
  double batch;  // The samples in a step, counted in whole contexts.
  Index steps;
};

// What a run prints before its first step: the data, the model, its memory and its exchange.
std::string overview_of_run(const TrainSettings& settings, const TrainData& data,
                            const Model& model, const RunMemory& memory, const Trainer& trainer);

// The operations and bytes of one step, and of all that are left.
std::string cost_of_run(const Model& model, const Trainer& trainer, Remaining remaining);

// What --dry-run --json prints. A run that does not fit has no trainer.
std::string figures_of_run(const TrainSettings& settings, const Model& model,
                           const RunMemory& memory, const Trainer* trainer, Remaining remaining);

}  // namespace lockstep
