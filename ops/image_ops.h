#pragma once

#include <algorithm>
#include <compare>

#include "ops/layer_ops.h"

// Ops on images, which are [samples, height, width, channels].
namespace lockstep::ops {

// How a window slides along one side of an image.
struct Slide {
  Index in = 1;
  Index out = 1;
  Index size = 1;
  Index stride = 1;
  Index pad = 0;  // Before the first pixel.

  constexpr Index start_of(Index output) const { return output * stride - pad; }
  constexpr Range inputs_of(Index output) const {
    return {std::max<Index>(0, start_of(output)), std::min(in, start_of(output) + size)};
  }
  constexpr Range outputs_of(Index input) const {
    return {input + pad < size ? 0 : (input + pad - size) / stride + 1,
            std::min(out, (input + pad) / stride + 1)};
  }
  constexpr bool tiles() const { return pad == 0 && stride == size && out * size == in; }
  auto operator<=>(const Slide&) const = default;
};

struct Window {
  Slide down;
  Slide across;
  Index channels = 1;

  constexpr Index pixels_in() const { return down.in * across.in; }
  constexpr Index pixels_out() const { return down.out * across.out; }
  constexpr Index taps() const { return down.size * across.size; }
  constexpr Index patch() const { return taps() * channels; }
  auto operator<=>(const Window&) const = default;
};

// Weights are [height, width, channels, filters], and `slopes` is the gradient of the output.
struct Convolve {
  enum class Kind {
    kForward,         // out = activation(images * weights + bias)
    kInputGradient,   // From slopes and weights.
    kWeightGradient,  // From images and slopes; added to `out` if `accumulate`.
  };
  Kind kind = Kind::kForward;
  Window window;
  Index filters = 0;
  Index samples = 0;
  ConstFloats images;
  ConstFloats weights;
  ConstFloats slopes;
  Floats out;
  ConstFloats bias;
  Activation activation = Activation::kIdentity;
  bool accumulate = false;
  Precision precision = Precision::kFp32;
};

// Writes out what the window covers at some output pixels, counted through all samples, as
// [pixels, taps, channels]. Backward, it adds such patches to the images that they came from.
struct Patches {
  bool backward = false;
  Window window;
  Range pixels;
  ConstFloats in;
  Floats out;

  constexpr Range samples() const {
    return {pixels.begin / window.pixels_out(), ceil_div(pixels.end, window.pixels_out())};
  }
  constexpr Extent extent() const {
    return {backward ? samples().size() * window.pixels_in() : pixels.size() * window.taps(),
            window.channels};
  }
};

// The mean of each window's pixels, without the padding, or the first of its largest. Backward,
// `in` is the gradient of the output.
struct Pool {
  bool backward = false;
  Window window;
  ConstFloats in;
  Floats out;
  Floats choices;  // Which tap was largest, for each output. Empty: take the mean.

  // Where each pixel lies in just one window, a backward pass can go window by window.
  constexpr bool scatters() const {
    return backward && !choices.empty() && window.down.tiles() && window.across.tiles();
  }
  constexpr Extent extent() const {
    if (scatters()) return {std::ssize(in) / window.channels, window.channels, window.taps()};
    return {std::ssize(out) / window.channels, window.channels, backward ? 2 : window.taps()};
  }
};

}  // namespace lockstep::ops
