#pragma once

#include <cstring>

#include "ops/image_ops.h"

namespace lockstep::ops::cpu {

// Writes the im2col patch of an output pixel whose window may reach past the image.
template <class T>
void write_edge_patch(const Window& window, const T* image, Index out_y, Index out_x, T padding,
                      T* patch) {
  std::fill_n(patch, window.patch(), padding);
  const Range ys = window.down.inputs_of(out_y);
  const Range xs = window.across.inputs_of(out_x);
  for (Index y = ys.begin; y < ys.end; ++y) {
    const Index tap = (y - window.down.start_of(out_y)) * window.across.size + xs.begin -
                      window.across.start_of(out_x);
    std::copy_n(image + (y * window.across.in + xs.begin) * window.channels,
                xs.size() * window.channels, patch + tap * window.channels);
  }
}

// im2col for any type. It copies a window line by line, which beats ops::Patches on few channels.
template <class T>
void write_patches(const Window window, const T* images, Range pixels, T padding,
                   std::span<T> patches) {
  // A short line goes as one vector, whose excess the next line overwrites.
  constexpr Index kVector = 16 / sizeof(T);
  const Index length = window.across.size * window.channels;
  const Index step = window.across.in * window.channels;
  T* patch = patches.data();
  for (Index line = pixels.begin / window.across.out; line * window.across.out < pixels.end;
       ++line) {
    const Index out_y = line % window.down.out;
    const Index first = line * window.across.out;
    const Range ys = window.down.inputs_of(out_y);
    const T* image = images + line / window.down.out * window.down.in * step;
    const Range xs{std::max<Index>(0, pixels.begin - first),
                   std::min(window.across.out, pixels.end - first)};
    for (Index x = xs.begin; x < xs.end; ++x, patch += window.patch()) {
      if (ys.size() < window.down.size || window.across.inputs_of(x).size() < window.across.size) {
        write_edge_patch(window, image, out_y, x, padding, patch);
        continue;
      }
      const Index start = ys.begin * step + window.across.start_of(x) * window.channels;
      const bool by_vector = length <= kVector &&
                             start + (ys.size() - 1) * step + kVector <= window.down.in * step &&
                             (pixels.end - first - x - 1) * window.patch() >= kVector;
      for (Index y = 0; y < ys.size(); ++y) {
        if (by_vector) {
          std::memcpy(patch + y * length, image + start + y * step, kVector * sizeof(T));
        } else {
          std::copy_n(image + start + y * step, length, patch + y * length);
        }
      }
    }
  }
}

}  // namespace lockstep::ops::cpu
