#pragma once

#include <optional>

#include "ops/base.h"
#include "ops/codec_ops.h"
#include "ops/random.h"

// The work of layers. Matrices are row-major; an output may be the same memory as an
// input of the same shape, except in Matmul.
namespace lockstep::ops {

struct Operand {
  ConstFloats values;
  bool transposed = false;
};

// What the operands of a product are rounded to. Sums and results are always fp32. A CPU has no
// tf32, and takes fp32 for it.
enum class Precision { kFp32, kTf32, kBf16, kFp16 };

constexpr std::optional<Codec> codec_of(Precision precision) {
  if (precision == Precision::kBf16) return Codec::kBf16;
  if (precision == Precision::kFp16) return Codec::kBareFp16;
  return std::nullopt;
}

// A distance, in values, for each matrix of a product.
struct Strides {
  Index left = 0;
  Index right = 0;
  Index out = 0;
};

// out[rows, columns] = left[rows, depth] * right[depth, columns], plus out if `accumulate`.
struct Matmul {
  Operand left;
  Operand right;
  Floats out;
  Index rows = 0;
  Index columns = 0;
  Index depth = 0;
  bool accumulate = false;
  Precision precision = Precision::kFp32;
  // The rest is for fp32 and tf32 alone.
  Strides steps;    // From row to row as they are stored. 0: they lie side by side.
  Index count = 1;  // Of products,
  Strides next;     // and from one to the next.

  constexpr Index left_step() const {
    return steps.left > 0 ? steps.left : left.transposed ? rows : depth;
  }
  constexpr Index right_step() const {
    return steps.right > 0 ? steps.right : right.transposed ? depth : columns;
  }
  constexpr Index out_step() const { return steps.out > 0 ? steps.out : columns; }
};

enum class Activation { kIdentity, kRelu, kTanh, kSigmoid, kGelu, kGeluTanh };

// Whether the slope follows from the output alone, so that the input need not be kept.
constexpr bool slope_from_output(Activation kind) {
  return kind != Activation::kGelu && kind != Activation::kGeluTanh;
}

// out = activation(in + bias). `bias` has one value for each column, or none.
struct Activate {
  Activation kind = Activation::kIdentity;
  ConstFloats in;
  ConstFloats bias;
  Floats out;
  Index columns = 0;

  constexpr Extent extent() const { return {std::ssize(out) / columns, columns}; }
};

// gradient *= slope. `saved` is the activation's output if slope_from_output, else its input.
struct ActivateBackward {
  Activation kind = Activation::kIdentity;
  ConstFloats saved;
  Floats gradient;

  constexpr Extent extent() const { return {1, std::ssize(gradient)}; }
};

// Zeroes values with probability `rate` and scales up the rest. The mask of a row depends only on
// the key and on first_row + row, so it is also the backward pass, and is never stored.
struct Dropout {
  ConstFloats in;
  Floats out;
  Index columns = 0;
  float rate = 0;
  Key key;
  Index first_row = 0;

  constexpr Extent extent() const { return {std::ssize(out) / columns, columns}; }
};

// sums[column] = the sum of a term over the rows, plus what was there if `accumulate`.
struct ColumnSums {
  enum class Term {
    kValue,
    kSquaredDeviation,  // (value - share * moments[column])^2
    kTimesNormal,       // value * (x - mean) * scale, with those two in `moments` as [2, columns]
    kTimesRowNormal,    // The same, with `moments` as [rows, 2].
  };
  ConstFloats matrix;
  Floats sums;
  bool accumulate = false;
  Term term = Term::kValue;
  ConstFloats moments;
  ConstFloats x;
  float share = 1;
};

}  // namespace lockstep::ops
