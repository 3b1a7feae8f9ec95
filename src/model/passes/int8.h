#pragma once

#include "src/model/graph.h"

namespace lockstep {

// In host memory.
struct Int8Weights {
  std::vector<std::int8_t> codes;
  std::vector<float> scales;  // For each unit: the step of its weights times that of the input.
  ops::ByteCode input;
};

// Whether it is a dense layer or a convolution with weights of its own, whose sums fit 32 bits.
bool is_quantizable(const Node& node);

// Gives such a node a layer that multiplies bytes, and that can only run forward, in fp32.
void use_int8(Node& node, const Int8Weights& weights, Device& device, Stream& stream);

}  // namespace lockstep
