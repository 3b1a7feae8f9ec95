#pragma once

#include "src/data/dataset.h"

namespace lockstep {

// How training varies images.
struct Augmentation {
  Index pad = 0;  // A crop may reach this far past the edge, where it finds zeros.
  bool flip = false;
};

// Cuts `image` to the shape of `out`: at random with a key, and else around its centre.
void crop_image(ConstFloats image, const Shape& shape, const Augmentation& augmentation,
                std::optional<Key> key, Floats out, const Shape& out_shape);

// Of the last axis; samples of two axes are images of one channel.
Normalization measure_channels(const Dataset& data, const Shape& shape);

void normalize(const Normalization& normalization, Floats values);

}  // namespace lockstep
