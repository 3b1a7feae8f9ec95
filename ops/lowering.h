#pragma once

#include <functional>

#include "ops/op.h"

// Breaks convolution and attention into matrix products and simpler ops, within a workspace. The
// cuts depend on shapes and on the workspace's size alone.
namespace lockstep::ops {

using RunOp = std::function<void(const Op&)>;

// The workspace must hold at least one patch.
void lower(const Convolve& op, Floats workspace, const RunOp& run);

// A tile of queries meets all its keys at once, so no partial softmax is ever rescaled.
constexpr Index attention_workspace(const Attend& op, Index samples, Index tile) {
  return 2 * round_up(samples * std::min(tile, op.places) * op.places, 64);
}
void lower(const Attend& op, Range samples, Index head, Index tile, Floats workspace,
           const RunOp& run);

}  // namespace lockstep::ops
