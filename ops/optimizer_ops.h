#pragma once

#include <cmath>

#include "ops/tensor.h"

namespace lockstep::ops {

// An Update never has kMuon, which is made of other ops and of kAdamW.
enum class UpdateRule { kSgd, kAdam, kAdamW, kAdagrad, kSignum, kLion, kMuon };

// Clipping by a norm that is still on the device. The codec's noise is taken out first:
// squared norm = max(0, coded_weight * squares[0] - coded_noise) + squares[1].
struct NormClip {
  float limit = 0;                  // 0: no clipping.
  const double* squares = nullptr;  // Sums of squares: {decoded gradient, part sent in fp32}.
  double compressed_weight = 1;
  double compressed_noise = 0;

  constexpr double true_compressed_squares() const {
    const double squared = compressed_weight * squares[0] - compressed_noise;
    return squared > 0 ? squared : 0;
  }
};

// One fused kernel over flat fp32 tensors: scale, clip by norm, clip by value, decay, update.
struct Update {
  UpdateRule rule = UpdateRule::kSgd;
  Tensor weights;
  ConstTensor gradient;
  Tensor first;   // Momentum, Adam's first moment or Adagrad's sum. Empty for no momentum.
  Tensor second;  // Adam's second moment.
  float rate = 0;
  float beta1 = 0;
  float beta2 = 0;
  float epsilon = 0;
  float decay = 0;
  float first_correction = 1;  // Adam's 1 / (1 - beta^t).
  float second_correction = 1;
  float gradient_scale = 1;
  float clip_value = 0;  // 0: no clipping.
  NormClip clip;
  bool denoises = false;  // Takes the codec's noise, known from `clip`, out of `second`.
  // For a sparse update: the gradient has one row for each id, and only those rows are updated.
  ConstIndices ids;
  Tensor working;  // Receives a 16-bit copy of the new weights. May be empty.

  constexpr Index rows() const { return ids.empty() ? 1 : std::ssize(ids); }
};

// One shard's work in Signum or Lion with majority vote. It replaces the gradient by the direction
// whose signs are sent. The new momentum goes to `next_momentum`, as the step may yet be skipped.
struct MomentumDirection {
  Tensor gradient;
  ConstTensor momentum;
  Tensor next_momentum;
  float beta1 = 0;
  float beta2 = 0;
  float gradient_scale = 1;
  float clip_value = 0;
  NormClip clip;

  static constexpr Index rows() { return 1; }
};

// Multipliers that are computed once for a whole Update or MomentumDirection.
struct GradientFactors {
  float value;       // For the raw gradient.
  float square = 1;  // For its square in Adam's second moment.
};

template <class Op>
LOCKSTEP_PORTABLE float clip_factor(const Op& op) {
  if (op.clip.limit == 0) return op.gradient_scale;
  const double norm =
      op.gradient_scale * sqrt(op.clip.true_compressed_squares() + op.clip.squares[1]);
  return norm > op.clip.limit ? static_cast<float>(op.gradient_scale * op.clip.limit / norm)
                              : op.gradient_scale;
}

LOCKSTEP_PORTABLE GradientFactors factors_of(const MomentumDirection& op) {
  return {clip_factor(op)};
}

LOCKSTEP_PORTABLE GradientFactors factors_of(const Update& op) {
  if (!op.denoises || op.clip.squares[0] == 0) return {clip_factor(op)};
  // The floor bounds the step where shards cancel. Uncorrelated shards give 0.4 at one bit.
  constexpr double kLeastShare = 0.25;
  const double share = op.clip.true_compressed_squares() / op.clip.squares[0];
  return {clip_factor(op), static_cast<float>(share > kLeastShare ? share : kLeastShare)};
}

}  // namespace lockstep::ops
