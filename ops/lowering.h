#pragma once

#include <functional>
#include <optional>

#include "ops/op.h"

// Lowers convolution and attention to matrix products and simpler ops. The tiling depends only on
// shapes and on the workspace's size, so the results are reproducible.
namespace lockstep::ops {

using RunOp = std::function<void(const Op&)>;

// The workspace must hold at least one patch in fp32.
void lower(const Convolve& op, Bytes workspace, const RunOp& run);

// A tile of queries meets all its keys at once, so no partial softmax is ever rescaled. Under a
// causal mask, the keys after a tile's last query are left out.
struct AttentionTiling {
  Index queries;
  Index samples = 1;  // How many samples one batched product covers.
  // If set, each head is first copied to a contiguous matrix of this type.
  std::optional<DType> gathered_type;
};

Index workspace_bytes(const Attention& op, const AttentionTiling& tiling);

// Runs one key/value head with its query heads, for at most tiling.samples samples.
void lower(const Attention& op, Range samples, Index kv_head, const AttentionTiling& tiling,
           Bytes workspace, const RunOp& run);

}  // namespace lockstep::ops
