#pragma once

#include <algorithm>
#include <compare>

#include "ops/layer_ops.h"

// Ops on images, which are (samples * height * width, channels).
namespace lockstep::ops {

// The geometry of a convolution or pooling window along one axis of an image.
struct Slide {
  Index in = 1;
  Index out = 1;
  Index size = 1;
  Index stride = 1;
  Index pad = 0;  // The padding before the first pixel.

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

// Weights are (height * width * channels, filters). The two operands have one type, and `out` has
// that type or fp32. A CPU also takes fp32 weights, and rounds them to that type.
struct Convolve {
  enum class Kind {
    kForward,         // out = epilogue(images * weights)
    kInputGradient,   // From grad_output and weights.
    kWeightGradient,  // From images and grad_output. `out` is fp32.
  };
  Kind kind = Kind::kForward;
  Window window;
  ConstTensor images;
  ConstTensor weights;
  ConstTensor grad_output;
  Tensor out;
  bool accumulate = false;  // Add a gradient to `out`.
  Epilogue epilogue;
  bool tf32 = false;          // See Matmul::tf32.
  Index weights_version = 0;  // See Operand::version.

  constexpr DType type() const { return kind == Kind::kForward ? images.type : grad_output.type; }
  constexpr Index filters() const {
    return kind == Kind::kForward ? out.columns : grad_output.columns;
  }
  constexpr Index samples() const {
    return (kind == Kind::kForward ? out.rows : grad_output.rows) / window.pixels_out();
  }
};

// out = (bytes / 255 - mean) * scale, in fp32, bit for bit as the host computes it.
struct ScaleBytes {
  std::span<const std::uint8_t> bytes;
  ConstTensor normalization;  // (2, channels): means and scales. Empty: 0 and 1.
  Tensor out;

  LOCKSTEP_PORTABLE float at(Index index) const {
    const float value = static_cast<float>(bytes[index]) / 255;
    if (normalization.empty()) return value;
    const Index channel = index % normalization.columns;
    return (value - normalization.get<float>(0)[channel]) * normalization.get<float>(1)[channel];
  }
};

// im2col: writes the windows of some output pixels, numbered through all samples, as (pixels, taps
// * channels). A tap is one pixel of a window. Backward (col2im), it adds patches to images.
struct Patches {
  bool backward = false;
  Window window;
  Range pixels;
  ConstTensor in;
  Tensor out;

  constexpr Range samples() const {
    return {pixels.begin / window.pixels_out(), ceil_div(pixels.end, window.pixels_out())};
  }
  constexpr Extent extent() const {
    return {backward ? samples().size() * window.pixels_in() : pixels.size() * window.taps(),
            window.channels};
  }
};

// Average pooling, which does not count padding, or max pooling, where the first maximum wins. In
// the backward pass, `in` is grad_output.
struct Pool {
  bool backward = false;
  Window window;
  ConstTensor in;
  Tensor out;
  // The argmax in each window, in a type that holds it exactly. Empty for average pooling.
  Tensor choices;
  Epilogue epilogue;  // Only the forward pass applies it.

  // Where each pixel lies in just one window, a backward pass can go window by window.
  constexpr bool scatters() const {
    return backward && !choices.empty() && window.down.tiles() && window.across.tiles();
  }
  constexpr Extent extent() const {
    return scatters() ? in.extent(window.taps()) : out.extent(backward ? 2 : window.taps());
  }
};

}  // namespace lockstep::ops
