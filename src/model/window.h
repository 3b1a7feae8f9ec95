#pragma once

#include "src/model/layers/layers.h"

namespace lockstep {

// Parses the arguments size, stride and pad. Samples of two axes are images of one channel. A
// pool's stride defaults to its size and its padding to none; a convolution's to 1 and `same`.
ops::Window window_of(const LayerSetup& setup, bool pools);

}  // namespace lockstep
