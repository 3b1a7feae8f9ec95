#pragma once

#include "ops/layer_ops.h"

// Layer and batch normalisation. `normal` stands for (x - mean) * scale, where the scale is one
// over the deviation, and `moments` holds those two.
namespace lockstep::ops {

// out = gain * normal + bias, with the moments of each row.
struct LayerNorm {
  ConstTensor in;
  ConstTensor gain;
  ConstTensor bias;  // May be empty.
  Tensor moments;    // (rows, 2)
  Tensor out;
  float epsilon = 0;
  // If these are not empty, x is in + residual, and is stored in `sum`.
  ConstTensor residual;
  Tensor sum;
  bool centers = true;  // If not, the mean counts as 0, which gives RMSNorm.

  constexpr Extent whole_rows() const { return out.extent(); }
};

struct LayerNormBackward {
  ConstTensor x;
  ConstTensor gain;
  ConstTensor moments;
  ConstTensor grad_output;
  Tensor grad_input;
  bool accumulate = false;
  bool centers = true;

  constexpr Extent whole_rows() const { return x.extent(); }
};

struct LayerNormParameterGradients {
  ConstTensor x;
  ConstTensor moments;
  ConstTensor grad_output;
  Tensor grad_gain;
  Tensor grad_bias;  // May be empty.
  bool accumulate = false;

  ColumnTotals totals() const { return {x.extent(), grad_gain, grad_bias, accumulate}; }
};

// Sums each column's differences from its first value, and their squares. That value is near enough
// to the mean to avoid cancellation, so one pass gives both mean and variance.
struct BatchNormSums {
  ConstTensor x;
  Tensor sums;  // (2, columns)

  ColumnTotals totals() const { return {x.extent(), sums.row(0), sums.row(1)}; }
};

// Computes each column's moments from BatchNormSums. Without sums (in evaluation), or for a single
// row, which has no variance, it uses the running statistics.
struct BatchNormMoments {
  ConstTensor x;
  ConstTensor sums;
  ConstTensor running;  // (2, columns): mean and variance.
  Tensor moments;       // (2, columns)
  // (2, columns), in training. Receives the sums of x - running mean, and of its square.
  Tensor report;
  float epsilon = 0;
  bool accumulate = false;  // Add to the report.

  constexpr Extent extent() const { return {1, moments.columns}; }
};

// out = epilogue(gain * normal), with the moments of each column.
struct BatchNorm {
  ConstTensor x;
  ConstTensor moments;
  ConstTensor gain;
  Tensor out;
  Epilogue epilogue;

  constexpr Extent extent() const { return out.extent(); }
};

// Backpropagates through the activation, and sums the gradient and gradient * normal by column.
struct BatchNormGradientSums {
  ActivationBackward activation;
  ConstTensor x;
  ConstTensor moments;
  Tensor grad_bias;
  Tensor grad_gain;

  ColumnTotals totals() const { return {x.extent(), grad_bias, grad_gain}; }
};

struct BatchNormBackward {
  ConstTensor x;
  ConstTensor moments;
  ConstTensor gain;
  // The next two are sums over these rows alone, or empty if the moments did not depend on x.
  ConstTensor grad_bias;
  ConstTensor grad_gain;
  ConstTensor grad_output;
  Tensor grad_input;

  constexpr Extent extent() const { return x.extent(); }
};

// Moves the running statistics towards those of a whole batch.
struct TrackStatistics {
  ConstTensor report;  // BatchNormMoments::report, summed over all shards.
  Tensor running;
  float count = 1;
  float momentum = 0;

  constexpr Extent extent() const { return {1, running.columns}; }
};

}  // namespace lockstep::ops
