#pragma once

#include <map>

#include "src/checkpoint/saved_model.h"
#include "src/optim/train_state.h"
#include "src/sync/exchange_plan.h"

namespace lockstep {

// Where a run was computed. A resume gives the same bits only where this is the same.
struct Origin {
  std::string version;
  std::string build;
  std::string device;
  std::vector<std::string> plain_ops;  // On a GPU, those that did without a library's plan.
};

// All of a checkpoint but its arrays. docs/checkpoints.md describes how it is stored.
struct SavedRun : SavedModel {
  std::map<std::string, std::string> digests;  // Of the data files, by the flag that names them.
  Index train_samples = 0;                     // In an epoch.
  ExchangePlan plan;
  TrainState state;
  Origin origin;
  std::vector<std::string> part_digests;  // By worker, under local steps.

  void write_to(io::Checkpoint& checkpoint) const;
  static SavedRun read_from(const io::Checkpoint& checkpoint);
};

}  // namespace lockstep
