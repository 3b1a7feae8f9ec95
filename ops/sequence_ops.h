#pragma once

#include "ops/layer_ops.h"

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
  ConstTensor output;  // The forward pass's `out`. Only cuDNN's backward pass reads it.
  // If set, cuDNN's backward pass is split until it needs only these bytes, or takes single heads.
  // That lets a check split a small op as a long context would be.
  Index workspace_limit = 0;
  Index window = 0;  // If set, a causal query sees only so many keys, its own included.

  constexpr Index samples() const { return qkv.rows / seq_len; }
  constexpr Index head_size() const { return qkv.columns / (heads + 2 * kv_heads); }
  constexpr bool backward() const { return !grad_output.empty(); }
};

// Turns the scores of some queries into weights that sum to one. The matrices are (samples *
// queries, keys). The inputs are fp32, and may be overwritten.
struct AttentionSoftmax {
  Tensor scores;
  Tensor weights;
  Tensor log_sum_exp;  // (samples, queries). Written forward, and read backward.
  // These two are empty in the forward pass.
  ConstTensor grad_weights;
  Tensor grad_scores;
  Index first_query = 0;  // The position of the first query in the sequence.
  float scale = 1;
  bool causal = true;
  Index window = 0;

  constexpr Extent whole_rows() const { return scores.extent(); }
};

// Rotary positions, in place. Value i of each head turns with value i + head_size / 2.
struct Rotary {
  Tensor values;       // (samples * seq_len, heads * head_size)
  ConstTensor angles;  // fp32, (seq_len, head_size): the cosines, and then the sines.
  bool backward = false;

  constexpr Index heads() const { return values.columns / angles.columns; }
  constexpr Extent extent() const { return {values.rows, angles.columns / 2, 2 * heads()}; }
};

// Stores the keys and values of new positions in a cache, which has a column for each position.
struct AppendToCache {
  ConstTensor keys_and_values;  // (positions, 2 * kv_heads * head_size)
  Tensor cache;                 // Its transpose.

  constexpr Extent extent() const { return {keys_and_values.size(), 1}; }
};

// Causal attention for the last positions of one text, whose keys and values are all in the cache.
struct CachedAttention {
  ConstTensor queries;  // (positions, heads * head_size)
  ConstTensor cache;    // (2 * kv_heads * head_size, the text's length)
  Tensor scores;        // Scratch in fp32: (positions * heads, the text's length)
  Tensor out;           // Like the queries.
  Index head_size = 0;
  Index window = 0;

  constexpr Extent whole_rows() const { return scores.extent(head_size); }
};

// One time step of an LSTM, with a row for each sample. The gates are input, forget, candidate and
// output, side by side. The cell state is fp32.
struct LstmCell {
  ConstTensor from_input;  // x * input weights
  ConstTensor bias;
  Tensor gates;  // In: hidden * recurrent weights. Out: the activated gates.
  ConstTensor cell_before;
  Tensor cell;
  Tensor hidden;
  Tensor output;  // A second copy of `hidden`. Empty if this step gives none.

  constexpr Extent extent() const { return cell.extent(16); }
};

struct LstmCellBackward {
  Tensor gates;            // In: the activated gates. Out: the gradient of their inputs.
  Tensor grad_from_input;  // Receives a second copy of that gradient.
  ConstTensor cell_before;
  ConstTensor cell;
  ConstTensor grad_hidden;  // fp32, from the next step.
  Tensor grad_cell;         // In: from the next time step. Out: for the previous one.
  ConstTensor grad_output;  // Empty if this step gave no output.

  constexpr Extent extent() const { return cell.extent(16); }
};

}  // namespace lockstep::ops
