#pragma once

#include "ops/cpu/kernels.h"

// Our own fp32 products, for AVX2. There oneDNN 2.6 takes up to twice as long on the tiles of
// training, which it reads in place, and still a tenth longer on dense copies of them.
//
// The depth is cut into blocks. A result is the sum, in order, of one chain of fused multiply-adds
// for each block, so the way that rows and columns are cut changes no bit.
namespace lockstep::ops::cpu {

struct Panels;

struct PackedKernels {
  static constexpr Index kDepth = 256;  // Of a block.
  static constexpr Index kPanel = 16;   // A block is packed in panels of so many columns.
  // So many columns of a packed block stay in the second-level cache while rows pass by them.
  static constexpr Index kColumns = 256;
  static constexpr Index kRows = 96;  // A transposed left operand is packed so many at a time.

  // Fills panels of [depth, kPanel] from a block of fp32, and pads the last with zeros.
  void (*pack)(const Operand& right, float* panels);
  // out = left * right, or with `adds` out += left * right, for one block.
  void (*multiply)(const Operand& left, Panels right, const Tensor& out, bool adds);
};

// A right operand. Each row of a panel must be one aligned cache line, in memory that may be read.
struct Panels {
  static Panels packed(const float* values, Index depth) {
    return {values, PackedKernels::kPanel, depth * PackedKernels::kPanel};
  }
  static Panels in_place(const ConstTensor& matrix) {
    return {matrix.get<float>(), matrix.stride, PackedKernels::kPanel};
  }

  Panels from_column(Index column) const {
    return {values + column / PackedKernels::kPanel * panel_step, depth_step, panel_step};
  }

  const float* values;
  Index depth_step;
  Index panel_step;
};

// Null where oneDNN is used. The functions below need them.
const PackedKernels* packed_kernels();

// These two take fp32 for `left` and `out`. The second runs on the calling thread, takes fp32 for
// `right` too, and ignores the epilogue.
void multiply_packed(ThreadPool& pool, const Matmul& op, PackedWeights& cache);
void multiply_packed_here(const Matmul& op);
Index packed_values(const Matmul& op);  // The most that the first packs at a time.

// `scratch` holds as much as `to`, with its rows padded to whole panels.
void transpose_fp32(const ConstTensor& from, const Tensor& to, float* scratch);

// For one key/value head of one sample, in tiles of so many queries.
Index packed_attention_bytes(const Attention& op, Index tile);
void attend_packed(const Attention& op, Index tile, Index sample, Index kv_head, Bytes scratch);

// Writes the rows `part` of a weight gradient, summed over some output pixels.
bool suits_packed_kernels(const Convolve& op);
void find_packed_weight_gradient(const Convolve& op, Range pixels, Range part, const Tensor& out);

}  // namespace lockstep::ops::cpu
