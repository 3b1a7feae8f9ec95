#pragma once

#include <map>

#include "src/data/dataset.h"
#include "src/model/model.h"
#include "src/training/exchange_plan.h"
#include "src/training/position.h"

namespace lockstep {

// What must be the same for the bits to be.
struct Origin {
  std::string version;
  std::string build;
  std::string device;
};

// All of a checkpoint but its arrays. docs/checkpoints.md describes how it is stored.
struct SavedRun {
  std::map<std::string, std::string> settings;  // By flag.
  std::map<std::string, std::string> digests;   // By flag.
  Task task;
  Index train_samples = 0;  // In an epoch.
  Index evaluation_block = 0;
  ExchangePlan plan;
  Position position;
  Origin origin;

  Model model() const;

  void write_to(io::Checkpoint& checkpoint) const;
  static SavedRun read_from(const io::Checkpoint& checkpoint);
};

// The flags that define a run, with their values.
std::map<std::string, std::string> defining_settings(const cli::Flags& flags);

}  // namespace lockstep
