#pragma once

#include "ops/tensor.h"

namespace lockstep::ops {

// What every loss reads and writes. A row is a prediction, and its results are fp32.
struct LossRows {
  ConstTensor outputs;
  Tensor losses;
  Tensor scores;  // Classification: the share that is right. Regression: the mean squared error.
  // Of each row's loss, times gradient_scale. It may overwrite the outputs. Empty when evaluating.
  Tensor gradient;
  float gradient_scale = 1;
};

constexpr Index kNoLabel = -1;  // A row with this has no loss and no gradient.

// Cross-entropy of logits. Of equal largest logits, the first is the prediction.
struct SoftmaxLoss {
  LossRows rows;
  ConstIndices labels;
  float smoothing = 0;  // The share of the target that is spread evenly over all classes.
  Tensor in_top_five;   // 1 or 0 for each row. May be empty.

  constexpr Extent whole_rows() const { return rows.outputs.extent(); }
};

enum class Distance { kSquared, kAbsolute, kLogistic };

// The mean over a row of the distance between each output and its target.
struct DistanceLoss {
  Distance kind = Distance::kSquared;
  LossRows rows;
  ConstTensor targets;
  Tensor absolute_errors;  // The mean of each row. May be empty.
  ConstTensor units;  // What each column's error is multiplied by, except in the loss. Likewise.

  constexpr Extent whole_rows() const { return rows.outputs.extent(); }
};

}  // namespace lockstep::ops
