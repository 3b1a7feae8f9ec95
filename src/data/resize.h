#pragma once

#include "io/pictures/picture.h"
#include "src/model/spec.h"

namespace lockstep {

// A part of a picture, in pixels from its top left corner. Index 0 is down, and 1 is across.
struct Cutout {
  std::array<double, 2> start;
  std::array<double, 2> length;
};

// Scales the cutout to `size`, as Pillow's bilinear filter does, which widens as it shrinks. It
// computes bytes in whole numbers, so every CPU gives the same bits. T is the type of the picture's
// values, and `out` has as many channels.
template <class T>
void resize(const io::Picture& picture, const Cutout& cutout, Sides size, std::span<T> out);

// The same with Pillow's own arithmetic, which is slower, and gives the bytes of its `resize`.
template <class T>
void resize_as_pillow(const io::Picture& picture, const Cutout& cutout, Sides size, bool is_bicubic,
                      std::span<T> out);

// The precision of the two functions' weights.
constexpr int kWeightBits = 15;
constexpr int kPillowBits = 22;

}  // namespace lockstep
