#pragma once

#include "ops/layer_ops.h"

// The ops of a transformer.
namespace lockstep::ops {

// Forward, out = gain * normal + bias. Backward, `out` turns from its gradient into that of x.
struct LayerNorm {
  bool backward = false;
  ConstFloats x;
  ConstFloats gain;
  ConstFloats bias;  // May be empty.
  Floats moments;    // [rows, 2]: the mean, and one over the deviation.
  Floats out;
  float epsilon = 0;

  constexpr Extent whole_rows() const { return {std::ssize(moments) / 2, std::ssize(gain)}; }
};

// Scaled dot-product attention. Its products take tensor cores as tf32, unless the precision is
// fp32.
struct Attend {
  ConstFloats qkv;     // [samples, places, 3, heads, width / heads]
  ConstFloats slopes;  // The gradient of the result. Empty in the forward pass.
  Floats out;          // The result, as [samples, places, width], or the gradient of qkv.
  Index samples = 0;
  Index places = 0;
  Index width = 0;
  Index heads = 0;
  bool causal = true;
  Precision precision = Precision::kFp32;
};

// Turns the scores of some queries, as [samples, queries, keys], into weights that sum to one.
struct AttentionWeights {
  Floats scores;
  Floats slopes;  // Turns from the gradient of the weights into that of the scores. May be empty.
  Range queries;
  Index keys = 0;
  float scale = 1;
  bool causal = true;

  constexpr Extent whole_rows() const { return {std::ssize(scores) / keys, keys}; }
};

}  // namespace lockstep::ops
