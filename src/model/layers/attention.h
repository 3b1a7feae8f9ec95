#pragma once

#include "src/model/layers/rotary.h"

namespace lockstep {

struct AttentionArguments {
  Index heads = 0;
  bool causal = true;
  bool bias = true;
  Index kv_heads = 0;
  Index head_size = 0;
  bool qkv_bias = false;  // True wherever `bias` is. Qwen2 has it alone.
  Rope rope;

  // Fills in the defaults, for samples of this width.
  static AttentionArguments from(LayerArguments& arguments, Index width);
};

}  // namespace lockstep
