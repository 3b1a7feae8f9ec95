#pragma once

#include "ops/image_ops.h"

namespace lockstep::ops {

// Before VNNI, x86 adds two products of bytes in 16 bits, which larger weights would overflow.
constexpr int kLargestInt8Weight = 63;
// Keeps a sum inside 32 bits.
constexpr Index kLongestInt8Patch = (Index{1} << 31) / (255 * kLargestInt8Weight);

// Affine quantization: a value is step * (code - zero), with a code from 0 to 255.
struct ByteCode {
  float per_step = 1;  // 1 / step
  int zero = 0;

  constexpr int of(float value) const {
    const float code = value * per_step + (static_cast<float>(zero) + 0.5F);
    const float above = code > 0 ? code : 0;
    return static_cast<int>(above < 255 ? above : 255);
  }
};

// out = scales * (the images' codes, less their zero, convolved with the weights). The sums are
// exact, so all devices agree. A dense layer is a window of one pixel, with a sample for each row.
// The tensors are fp32.
struct Int8Convolve {
  Window window;
  ByteCode code;
  ConstTensor images;
  std::span<const std::int8_t> weights;  // [patch, filters]
  ConstTensor scales;                    // One for each filter.
  Tensor out;

  // The reference implementation, for one element of `out`.
  LOCKSTEP_PORTABLE float at(Index index) const {
    const Index filters = scales.size();
    const Index pixel = index / filters;
    const Index out_y = pixel / window.across.out % window.down.out;
    const Index out_x = pixel % window.across.out;
    const float* image =
        images.get<float>() + pixel / window.pixels_out() * window.pixels_in() * window.channels;
    const Range ys = window.down.inputs_of(out_y);
    const Range xs = window.across.inputs_of(out_x);
    int sum = 0;
    for (Index y = ys.begin; y < ys.end; ++y) {
      const Index tap = (y - window.down.start_of(out_y)) * window.across.size + xs.begin -
                        window.across.start_of(out_x);
      const float* values = image + (y * window.across.in + xs.begin) * window.channels;
      const std::int8_t* own = weights.data() + tap * window.channels * filters + index % filters;
      for (Index i = 0; i < xs.size() * window.channels; ++i)
        sum += (code.of(values[i]) - code.zero) * own[i * filters];
    }
    return static_cast<float>(sum) * scales.get<float>()[index % filters];
  }
};

}  // namespace lockstep::ops
