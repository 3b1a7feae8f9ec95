#pragma once

#include <cmath>

#include "ops/tensor.h"

namespace lockstep::ops {

enum class UpdateRule { kSgd, kAdam, kAdamW, kAdagrad, kSignum, kLion };

// Clipping by a norm that is still on the device. The codec's noise is taken out first:
// squared norm = max(0, coded_weight * squares[0] - coded_noise) + squares[1].
struct NormClip {
  float limit = 0;                  // 0: no clipping.
  const double* squares = nullptr;  // Of the decoded gradient, and of the part sent in fp32.
  double coded_weight = 1;
  double coded_noise = 0;

  constexpr double true_coded_squares() const {
    const double squared = coded_weight * squares[0] - coded_noise;
    return squared > 0 ? squared : 0;
  }
};

// One fused pass: scale, clip by norm, clip by value, decay, update. The tensors are flat, and
// fp32.
struct Update {
  UpdateRule rule = UpdateRule::kSgd;
  Tensor weights;
  ConstTensor gradient;
  Tensor first;   // Momentum, Adam's mean or Adagrad's history. Empty for no momentum.
  Tensor second;  // Adam's mean square.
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
  bool denoises = false;  // Adam's mean square leaves out the codec's share, which `clip` tells.
  // If there are any, the gradient has a row for each, and only those rows of the rest are touched.
  ConstIndices ids;
  Tensor working;  // Gets the new weights in 16 bits. May be empty.

  constexpr Index rows() const { return ids.empty() ? 1 : std::ssize(ids); }
};

// One shard's half of Signum or Lion under a vote. It replaces the gradient by the direction whose
// signs are sent. The momentum's next value goes elsewhere, since the step may yet be skipped.
struct Ballot {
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

// Worked out once for a whole Update or Ballot.
struct GradientFactors {
  float value;       // For the raw gradient.
  float square = 1;  // For its square in Adam's mean.
};

template <class Op>
LOCKSTEP_PORTABLE float clip_factor(const Op& op) {
  if (op.clip.limit == 0) return op.gradient_scale;
  const double norm = op.gradient_scale * sqrt(op.clip.true_coded_squares() + op.clip.squares[1]);
  return norm > op.clip.limit ? static_cast<float>(op.gradient_scale * op.clip.limit / norm)
                              : op.gradient_scale;
}

LOCKSTEP_PORTABLE GradientFactors factors_of(const Ballot& op) { return {clip_factor(op)}; }

LOCKSTEP_PORTABLE GradientFactors factors_of(const Update& op) {
  if (!op.denoises || op.clip.squares[0] == 0) return {clip_factor(op)};
  // The floor bounds the step where shards cancel each other. Unrelated ones give 0.4 at one bit.
  constexpr double kLeastShare = 0.25;
  const double share = op.clip.true_coded_squares() / op.clip.squares[0];
  return {clip_factor(op), static_cast<float>(share > kLeastShare ? share : kLeastShare)};
}

}  // namespace lockstep::ops
