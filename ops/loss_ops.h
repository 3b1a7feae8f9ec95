#pragma once

#include "ops/tensor.h"

namespace lockstep::ops {

// What every loss reads and writes. A row is a prediction, and its results are fp32.
struct LossRows {
  ConstTensor outputs;
  Tensor losses;
  Tensor scores;  // Classification: the share that is right. Regression: the mean squared error.
  // d(row's loss)/d(outputs) * gradient_scale. It may alias `outputs`. Empty in evaluation.
  Tensor gradient;
  float gradient_scale = 1;
};

constexpr Index kNoLabel = -1;  // Like ignore_index: the row has no loss and no gradient.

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
  Tensor absolute_errors;  // Receives each row's mean absolute error. May be empty.
  ConstTensor units;  // Scales each column's error in the metrics, not in the loss. May be empty.

  constexpr Extent whole_rows() const { return rows.outputs.extent(); }
};

}  // namespace lockstep::ops
