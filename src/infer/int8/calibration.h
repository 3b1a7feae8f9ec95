#pragma once

#include "src/infer/int8/weights.h"

namespace lockstep {

// Finds the range that a layer's input codes should cover.
class Calibration {
 public:
  void widen(ConstFloats values);
  ValueRange whole_range() const { return range_; }

  // After all values have widened the range, they come a second time.
  void count(ConstFloats values);
  // Cuts off rare large values where that loses the least information (Migacz, "8-bit inference
  // with TensorRT", 2017).
  ValueRange range_by_entropy() const;

 private:
  static constexpr Index kBins = 2048;

  float largest() const { return std::max(range_.high, -range_.low); }

  ValueRange range_;
  std::vector<double> bins_ = std::vector<double>(kBins);  // By magnitude.
};

}  // namespace lockstep
