#pragma once

#include "src/checkpoint/part_store.h"
#include "src/train/settings.h"

namespace lockstep {

// The files that a run starts from.
struct StartingPoint {
  std::unique_ptr<RunFolder> folder;  // Only the leader has one, and not in a dry run.
  std::unique_ptr<PartStore> parts;
  io::Checkpoint checkpoint;  // --from, or the newest whole one in --out. Its values are on disk.
  std::optional<SavedRun> saved;  // What that says, if there is one.
  std::string lost_part;          // Why a worker has no state in it, if that is so.
  bool goes_back = false;
  std::optional<io::Checkpoint> initial;  // The model of --init, whose values are on disk too.
  std::optional<SavedModel> initial_model;
  std::string initial_digest;

  // The checkpoint that the weights come from, if any.
  const io::Checkpoint& weights() const { return !saved && initial ? *initial : checkpoint; }
};

// Every rank calls it. It needs only the settings that no checkpoint keeps.
StartingPoint find_starting_point(const Job& job, const TrainSettings& settings, Notes& notes);

}  // namespace lockstep
