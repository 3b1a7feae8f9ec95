#pragma once

#include "src/train/settings.h"

namespace lockstep {

// The flags of `train`, and the variables that they are bound to.
struct TrainFlags {
  explicit TrainFlags(cli::Flags& all);
  TrainFlags(const TrainFlags&) = delete;
  TrainFlags& operator=(const TrainFlags&) = delete;

  cli::Flags& flags;
  DataFlags data;
  TrainSettings settings;  // As far as they are given. resolve.h completes them.
};

cli::Value store_name(std::string& target);

}  // namespace lockstep
