#pragma once

#include "src/checkpoint/out_folder.h"
#include "src/train/train_data.h"

namespace lockstep {

// The files that a run starts from.
struct StartingPoint {
  std::unique_ptr<OutFolder> folder;      // Only the leader has one.
  io::Checkpoint checkpoint;              // --from, or the newest in --out. Its values are on disk.
  std::optional<SavedRun> saved;          // What that says, if there is one.
  std::optional<io::Checkpoint> initial;  // The model of --init.
  bool goes_back = false;                 // Only the leader knows.
};

// Every rank calls it. Both functions add notes for the user.
StartingPoint find_starting_point(const Job& job, const TrainSettings& settings, Notes& notes);

struct RunDefinition {
  Model model;
  TrainData data;
  SavedRun run;
};

// Completes the settings from the checkpoint and from their defaults, reads the data, and builds
// the model. It neither communicates nor takes the device's memory, so bad input is found early.
RunDefinition define_run(const StartingPoint& start, const cli::Flags& flags,
                         const Hardware& hardware, TrainSettings& settings, Notes& notes);

}  // namespace lockstep
