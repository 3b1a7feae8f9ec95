#pragma once

#include "src/data/dataset.h"

namespace lockstep {

struct Augmentation {
  Index pad = 0;  // A crop may reach this far past the edge, where it finds zeros.
  bool flip = false;
  bool resizes = false;  // The random resized crop, for pictures.
};

// Cuts `image` to the shape of `out`: at random with a key, and else around its centre.
template <class T>
void crop_image(std::span<const T> image, const Shape& shape, const Augmentation& augmentation,
                std::optional<Key> key, std::span<T> out, const Shape& out_shape) {
  const Index channels = std::ssize(image) / (shape[0] * shape[1]);
  const auto corner = [&](int axis) {
    const Index slack = shape[axis] - out_shape[axis];
    return key ? static_cast<Index>(key->bits(axis) % (slack + 2 * augmentation.pad + 1)) -
                     augmentation.pad
               : slack / 2;
  };
  const Index top = corner(0);
  const Index left = corner(1);
  const bool flips = key && augmentation.flip && key->bits(2) % 2 == 1;
  const Index width = out_shape[1];
  std::ranges::fill(out, T{0});
  for (Index y = std::max<Index>(0, -top); y < std::min(out_shape[0], shape[0] - top); ++y) {
    for (Index x = std::max<Index>(0, -left); x < std::min(width, shape[1] - left); ++x) {
      const T* from = &image[((top + y) * shape[1] + left + x) * channels];
      T* to = &out[(y * width + (flips ? width - 1 - x : x)) * channels];
      for (Index channel = 0; channel < channels; ++channel) to[channel] = from[channel];
    }
  }
}

// Whether the shape is more likely (C, H, W), as PyTorch has it, than (H, W, C).
inline bool looks_channels_first(const Shape& shape) {
  return shape.size() == 3 && shape[0] <= 4 && std::min(shape[1], shape[2]) > 4 &&
         (shape[0] > 1 || shape[1] == shape[2]);
}

inline Shape with_channels_last(const Shape& shape) { return {shape[1], shape[2], shape[0]}; }

template <class T>
void move_channels_last(std::span<T> image, Index channels) {
  thread_local std::vector<T> planes;
  planes.assign(image.begin(), image.end());
  const Index pixels = std::ssize(image) / channels;
  for (Index channel = 0; channel < channels; ++channel) {
    for (Index pixel = 0; pixel < pixels; ++pixel)
      image[pixel * channels + channel] = planes[channel * pixels + pixel];
  }
}

// Measures each channel's mean and deviation. Channels come last; a 2-D sample has just one.
Normalization measure_channels(const Dataset& data, const Shape& shape);

void normalize(const Normalization& normalization, Floats values);

}  // namespace lockstep
