#pragma once

#include "io/checkpoint.h"
#include "src/model/passes/int8.h"

// How a checkpoint holds an int8 layer. docs/checkpoints.md describes it.
namespace lockstep {

struct ValueRange {
  float low = 0;
  float high = 0;
};

// Puts codes in the place of a layer's weights, for inputs that lie in that range.
void quantize_layer(io::Checkpoint& checkpoint, const std::string& layer, ValueRange input);

// Turns all codes back into weights.
void dequantize(io::Checkpoint& checkpoint);

// For a node that is quantized, on the rank that has the checkpoint's file.
Int8Weights int8_weights_in(const io::Checkpoint& checkpoint, const Node& node);

}  // namespace lockstep
