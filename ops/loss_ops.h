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
  float smoothing = 0;  // The share of the target that is spread evenly over all classes.
  Floats in_top_five;   // 1 or 0 for each row. May be empty.

  constexpr Extent whole_rows() const { return {std::ssize(rows.losses), rows.columns}; }
};

enum class Distance { kSquared, kAbsolute, kLogistic };

// The mean over a row of the distance between each output and its target.
struct DistanceLoss {
  Distance kind = Distance::kSquared;
  LossRows rows;
  ConstFloats targets;
  Floats absolute_errors;  // The mean of each row. May be empty.
  ConstFloats units;  // What each column's error is multiplied by, except in the loss. Likewise.

  constexpr Extent whole_rows() const { return {std::ssize(rows.losses), rows.columns}; }
};

}  // namespace lockstep::ops
