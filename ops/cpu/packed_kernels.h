#pragma once

#include "ops/op.h"

// Our own fp32 products, for AVX2. There oneDNN 2.6 takes up to twice as long on the tiles of
// training, which it reads in place, and still a tenth longer on dense copies of them.
//
// The depth is cut into blocks. A result is the sum, in order, of one chain of fused multiply-adds
// for each block, so the way that rows and columns are cut changes no bit.
namespace lockstep::ops::cpu {

struct PackedKernels {
  static constexpr Index kDepth = 256;  // Of a block.
  static constexpr Index kPanel = 16;   // A block is packed in panels of so many columns.
  // So many columns of a packed block stay in the second-level cache while rows pass by them.
  static constexpr Index kColumns = 256;
  static constexpr Index kRows = 96;  // A transposed left operand is packed so many at a time.

  // Fills panels of [depth, kPanel] from a block of fp32, and pads the last with zeros.
  void (*pack)(const Operand& right, float* panels);
  // out = left * panels, or with `adds` out += left * panels, for one block.
  void (*multiply)(const Operand& left, const float* panels, const Tensor& out, bool adds);
};

// Null where oneDNN is used.
const PackedKernels* packed_kernels();

}  // namespace lockstep::ops::cpu
