#pragma once

#include "src/data/training/train_data.h"
#include "src/train/starting_point.h"

namespace lockstep {

// What a run trains, on what, and what its checkpoints say of that.
struct RunDefinition {
  Model model;
  TrainData data;
  SavedRun run;
  const StartingPoint& start;
  TrainSettings settings;  // With the defaults that depend on the data.

  Precision precision() const { return value_in(kPrecisions, run.settings.at("precision")); }
  // Freezes a model of this run, and gives it a precision and its loss.
  void prepare(Model& built, Precision precision) const;
};

Index evaluation_block_for(const TrainSettings& settings, const Task& task);

// Reads the data, and builds the model for it. It neither communicates nor takes the device's
// memory, so bad input is found early.
RunDefinition define_run(StartingPoint& start, const TrainSettings& given, const Hardware& hardware,
                         Notes& notes);

}  // namespace lockstep
