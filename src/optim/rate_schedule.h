#pragma once

#include <map>
#include <optional>
#include <string>

#include "ops/base/types.h"

namespace lockstep {

// How the learning rate moves through a run.
struct RateSchedule {
  enum class Decay { kNone, kCosine, kLinear, kWarmupStableDecay };

  Decay decay = Decay::kNone;
  std::optional<double> floor;         // The rate at which a decay ends. Default: 0.
  std::map<Index, double> from_epoch;  // Epochs count from 1.
  Index warmup = 0;

  bool decays() const { return decay != Decay::kNone; }
  void parse(const std::string& text);  // Leaves `warmup` and `floor` alone.
  std::string show() const;

  // For the step that follows `steps_done`, in epoch number `epoch`.
  double rate(double base, Index steps_done, Index total_steps, Index epoch) const;
};

}  // namespace lockstep
