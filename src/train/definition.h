#pragma once

#include "src/checkpoint/out_folder.h"
#include "src/data/training/train_data.h"
#include "src/train/settings.h"

namespace lockstep {

// The files that a run starts from.
struct StartingPoint {
  std::unique_ptr<OutFolder> folder;      // Only the leader has one.
  io::Checkpoint checkpoint;              // --from, or the newest in --out. Its values are on disk.
  std::optional<SavedRun> saved;          // What that says, if there is one.
  std::optional<io::Checkpoint> initial;  // The model of --init, whose values are on disk too.
  std::optional<SavedModel> initial_model;
  std::string initial_digest;
  bool goes_back = false;  // Only the leader knows.

  // The checkpoint that the weights come from, if any.
  const io::Checkpoint& weights() const { return !saved && initial ? *initial : checkpoint; }
};

// Every rank calls it. Both functions add notes for the user.
StartingPoint find_starting_point(const Job& job, const TrainSettings& settings, Notes& notes);

struct RunDefinition {
  Model model;
  TrainData data;
  SavedRun run;
  const StartingPoint& start;

  Precision precision() const { return value_in(kPrecisions, run.settings.at("precision")); }
  // Freezes a model of this run, and gives it a precision and its loss.
  void prepare(Model& built, const TrainSettings& settings, Precision precision) const;
};

Index evaluation_block_for(const TrainSettings& settings, const Task& task);

// Reads the data, and builds the model for it. It neither communicates nor takes the device's
// memory, so bad input is found early.
RunDefinition define_run(StartingPoint& start, const TrainSettings& settings,
                         const Hardware& hardware, Notes& notes);

}  // namespace lockstep
