#pragma once

#include "ops/layer_ops.h"

// Attention and the LSTM.
namespace lockstep::ops {

// Scaled dot-product attention, forward or backward. Each key/value head serves heads / kv_heads
// neighbouring query heads.
struct Attention {
  ConstTensor qkv;          // (samples * seq_len, (heads + 2 * kv_heads) * head_size)
  Tensor log_sum_exp;       // fp32, (samples, heads * seq_len). The forward pass saves it.
  ConstTensor grad_output;  // Empty in the forward pass.
  Tensor out;  // (samples * seq_len, heads * head_size), or backward the gradient of qkv.
  Index seq_len = 0;
  Index heads = 0;
  Index kv_heads = 0;
  bool causal = true;
  bool tf32 = false;
  ConstTensor output;  // For the backward pass: what the forward pass gave. Only cuDNN reads it.

  constexpr Index samples() const { return qkv.rows / seq_len; }
  constexpr Index head_size() const { return qkv.columns / (heads + 2 * kv_heads); }
  constexpr bool backward() const { return !grad_output.empty(); }
};

// Turns the scores of some queries into weights that sum to one. The matrices are
// (samples * queries, keys). Those that come in are fp32, and may be overwritten.
struct AttentionSoftmax {
  Tensor scores;
  Tensor weights;
  Tensor log_sum_exp;  // (samples, queries). Written forward, and read backward.
  // These two are empty in the forward pass.
  ConstTensor grad_weights;
  Tensor grad_scores;
  Index first_query = 0;  // Its position.
  float scale = 1;
  bool causal = true;

  constexpr Extent whole_rows() const { return scores.extent(); }
};

// One time step of an LSTM, with a row for each sample. The gates are input, forget, candidate and
// output, side by side. The cell state is fp32.
struct LstmCell {
  ConstTensor from_input;  // The input's product.
  ConstTensor bias;
  Tensor gates;  // Comes with the recurrent product.
  ConstTensor cell_before;
  Tensor cell;
  Tensor hidden;
  Tensor output;  // A second copy of `hidden`. Empty if this step gives none.

  constexpr Extent extent() const { return cell.extent(16); }
};

struct LstmCellBackward {
  Tensor gates;            // Turns into the gradient of their inputs,
  Tensor grad_from_input;  // of which this gets a second copy.
  ConstTensor cell_before;
  ConstTensor cell;
  ConstTensor grad_hidden;  // fp32, from the next step.
  Tensor grad_cell;         // From the next step, and for the one before.
  ConstTensor grad_output;  // Empty if this step gave no output.

  constexpr Extent extent() const { return cell.extent(16); }
};

}  // namespace lockstep::ops
