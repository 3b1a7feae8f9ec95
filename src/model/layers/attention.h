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
  Index window = 0;         // If set, a position sees only so many, its own included.
  double qk_norm = 0;       // If set, the epsilon of an RMSNorm on each head's queries and keys.
  double query_scalar = 0;  // If set, scores are divided by its root, and not the head size's.

  // Fills in the defaults, for samples of this width.
  static AttentionArguments from(LayerArguments& arguments, Index width);
  std::string later_arguments() const;  // From rope on, with a comma before each.
};

// Applies qk_norm and query_scalar to a row of queries, keys and values, in place.
std::unique_ptr<Layer> make_head_norm(const std::string& name, const Shape& shape,
                                      const AttentionArguments& arguments);

}  // namespace lockstep
