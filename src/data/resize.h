#pragma once

#include "io/picture.h"
#include "src/model/spec.h"

namespace lockstep {

// A part of a picture, in pixels from its top left corner. Index 0 is down, and 1 is across.
struct Cutout {
  std::array<double, 2> start;
  std::array<double, 2> length;
};

// Scales the cutout to `size`, as Pillow's bilinear filter does, which widens as it shrinks. It
// computes in whole numbers, so every CPU gives the same bits. `rgb` is (height, width, 3).
void resize(const io::Picture& picture, const Cutout& cutout, Sides size,
            std::span<std::uint8_t> rgb);

}  // namespace lockstep
