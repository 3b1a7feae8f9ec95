#pragma once

#include <map>
#include <string>

#include "ops/base/types.h"

namespace lockstep {

// How the learning rate moves through a run.
struct RateSchedule {
  bool cosine = false;
  std::map<Index, double> from_epoch;  // Epochs count from 1.
  Index warmup = 0;

  void parse(const std::string& text);  // Leaves `warmup` alone.
  std::string show() const;

  // For the step that follows `steps_done`, in epoch number `epoch`.
  double rate(double base, Index steps_done, Index total_steps, Index epoch) const;
};

}  // namespace lockstep
