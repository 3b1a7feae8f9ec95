#pragma once

#include "ops/image_ops.h"

namespace lockstep::ops::cpu {

// As Patches, for any type, and faster where channels are few: it copies a window line by line.
template <class T>
void write_patches(const Window& window, const T* images, Range pixels, T padding,
                   std::span<T> patches) {
  std::ranges::fill(patches, padding);
  for (Index line = pixels.begin / window.across.out; line * window.across.out < pixels.end;
       ++line) {
    const Index out_y = line % window.down.out;
    const Index first = line * window.across.out;
    const Range ys = window.down.inputs_of(out_y);
    const T* image = images + line / window.down.out * window.pixels_in() * window.channels;
    for (Index pixel = std::max(first, pixels.begin);
         pixel < std::min(first + window.across.out, pixels.end); ++pixel) {
      const Range xs = window.across.inputs_of(pixel - first);
      for (Index y = ys.begin; y < ys.end; ++y) {
        const Index tap = (y - window.down.start_of(out_y)) * window.across.size + xs.begin -
                          window.across.start_of(pixel - first);
        std::copy_n(image + (y * window.across.in + xs.begin) * window.channels,
                    xs.size() * window.channels,
                    &patches[(pixel - pixels.begin) * window.patch() + tap * window.channels]);
      }
    }
  }
}

}  // namespace lockstep::ops::cpu
