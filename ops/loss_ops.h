#pragma once

#include "ops/base.h"

namespace lockstep::ops {

// What every loss reads and writes. A row is a sample.
struct LossRows {
  ConstFloats outputs;
  Index columns = 0;
  Floats losses;
  Floats scores;    // Classification: the share that is right. Regression: the mean squared error.
  Floats gradient;  // Of each row's loss, times gradient_scale. Empty when evaluating.
  float gradient_scale = 1;
};

constexpr Index kNoLabel = -1;  // A row with this has no loss and no gradient.

// Cross-entropy of logits. Of equal largest logits, the first is the prediction.
struct SoftmaxLoss {
  LossRows rows;
  std::span<const Index> labels;
};

enum class Distance { kSquared, kAbsolute, kLogistic };

// The mean over a row of the distance between each output and its target.
struct DistanceLoss {
  Distance kind = Distance::kSquared;
  LossRows rows;
  ConstFloats targets;
};

}  // namespace lockstep::ops
