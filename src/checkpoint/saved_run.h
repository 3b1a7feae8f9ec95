#pragma once

#include <map>

#include "src/checkpoint/saved_model.h"
#include "src/checkpoint/train_state.h"
#include "src/sync/exchange_plan.h"

namespace lockstep {

// What must be the same for the bits to be.
struct Origin {
  std::string version;
  std::string build;
  std::string device;
  std::vector<std::string> plain_ops;  // On a GPU, those that did without a library's plan.
};

// All of a checkpoint but its arrays. docs/checkpoints.md describes how it is stored.
struct SavedRun : SavedModel {
  std::map<std::string, std::string> digests;  // By flag.

  Index train_samples = 0;  // In an epoch.

  ExchangePlan plan;
  TrainState position;
  Origin origin;

  void write_to(io::Checkpoint& checkpoint) const;
  static SavedRun read_from(const io::Checkpoint& checkpoint);
};

// The flags that define a run, with their values.
std::map<std::string, std::string> defining_settings(const cli::Flags& flags);

}  // namespace lockstep
