#pragma once

#include <map>

#include "io/checkpoint.h"
#include "src/data/task.h"
#include "src/data/trained_on.h"

namespace lockstep {

constexpr Index kLargestEvaluationBlock = 256;

// What every kind of checkpoint has beside its arrays. docs/checkpoints.md describes it.
struct SavedModel {
  std::map<std::string, std::string> settings;  // By flag. At least model, loss and precision.
  Task task;
  Index evaluation_block = kLargestEvaluationBlock;
  bool is_int8 = false;
  std::vector<TrainedOn> trained_on;

  std::string setting(const std::string& flag) const {  // Empty if it is not set.
    return settings.contains(flag) ? settings.at(flag) : "";
  }
  AdapterSettings adapters() const;
  Model model() const;
  // For inference. It holds its weights in no more bits than the checkpoint and its products have.
  Model frozen_model(const io::Checkpoint& checkpoint) const;

  void write_to(io::Checkpoint& checkpoint) const;
  static SavedModel read_from(const io::Checkpoint& checkpoint);
};

}  // namespace lockstep
