#pragma once

#include "src/model/graph.h"

namespace lockstep {

// A layer's quantized weights, in host memory.
struct Int8Weights {
  std::vector<std::int8_t> codes;
  std::vector<float> scales;  // For each output: its weights' scale times the input's.
  ops::ByteCode input;
};

// Whether it is a dense layer or a convolution with weights of its own, whose sums fit 32 bits.
bool is_quantizable(const Node& node);

// Replaces a quantizable node's layer by an int8 one, for fp32 inference only. Its weight is then
// no parameter, and load_int8 fills it once the model has its memory.
void use_int8(Node& node);
bool is_int8(const Node& node);
void load_int8(const Node& node, const Int8Weights& weights, Stream& stream);

}  // namespace lockstep
