#pragma once

#include <algorithm>
#include <cmath>

#include "ops/base/types.h"

namespace lockstep {

// Under --precision fp16 the loss is multiplied by a power of two, so that small gradients do not
// round to zero. It halves when a gradient overflows, and doubles after a calm stretch.
struct LossScale {
  static constexpr Index kFirstExponent = 16;
  static constexpr Index kLargestExponent = 24;
  static constexpr Index kCalmSteps = 2000;

  Index exponent = kFirstExponent;
  Index calm_steps = 0;

  float value() const { return std::exp2(static_cast<float>(exponent)); }

  void after_calm_step() {
    if (++calm_steps < kCalmSteps) return;
    *this = {std::min(exponent + 1, kLargestExponent)};
  }

  // False if it cannot shrink, so that the scale is not to blame.
  bool after_overflow() {
    if (exponent == 0) return false;
    *this = {exponent - 1};
    return true;
  }
};

}  // namespace lockstep
