#pragma once

#include "ops/array_ops.h"
#include "ops/random.h"

// The work of layers. Activations and their gradients may have any type, and parameters' gradients
// and statistics are fp32. An output may be the same memory as an input of the same shape and type,
// except in Matmul.
namespace lockstep::ops {

enum class Activation { kIdentity, kRelu, kTanh, kSigmoid, kGelu, kGeluTanh };

// The derivative of a monotonic activation follows from its output, so its input need not be saved.
// It also commutes with max pooling.
constexpr bool is_monotonic(Activation kind) {
  return kind != Activation::kGelu && kind != Activation::kGeluTanh;
}

// What an op does to each result before it stores it: activation(result + bias + residual). Each
// tensor may be empty.
struct Epilogue {
  ConstTensor bias;  // fp32, with a value for each column.
  Activation activation = Activation::kIdentity;
  ConstTensor residual;
  Tensor pre_activation;  // Receives the activation's input, for the backward pass.

  bool empty() const {
    return bias.empty() && residual.empty() && activation == Activation::kIdentity;
  }
  Epilogue block(Range rows, Range columns) const {
    return {bias.column_range(columns), activation, residual.block(rows, columns),
            pre_activation.block(rows, columns)};
  }
};

// out = epilogue(in)
struct Pointwise {
  ConstTensor in;
  Tensor out;
  Epilogue epilogue;

  constexpr Extent extent() const { return out.extent(); }
};

// Copies values between any types and strides.
inline Pointwise cast(ConstTensor in, Tensor out) {
  if (in.is_contiguous() && out.is_contiguous()) return {in.flat(), out.flat()};
  return {in, out};
}

inline Pointwise add(ConstTensor left, ConstTensor right, Tensor out) {
  return {left.flat(), out.flat(), {.residual = right.flat()}};
}

// gradient *= the derivative. `saved` is a monotonic activation's output, or any other's input.
struct ActivationBackward {
  Activation kind = Activation::kIdentity;
  ConstTensor saved;
  Tensor gradient;

  constexpr Extent extent() const { return gradient.extent(); }
};

// ActivationBackward, fused with the gradient of the bias that came before the activation.
struct EpilogueBackward {
  ActivationBackward activation;
  Tensor grad_bias;
  bool accumulate = false;

  ColumnTotals totals() const { return {activation.extent(), grad_bias, {}, accumulate}; }
};

// out = slope * in + offset. Where `sign` is given and not above 0, the slope is `other_slope`.
struct PiecewiseLinear {
  ConstTensor in;
  Tensor out;
  float slope = 1;
  float offset = 0;
  ConstTensor sign;
  float other_slope = 0;

  constexpr Extent extent() const { return out.extent(); }
};

// out = silu(gate) * up. Each row of `in` holds the gate's values and then as many of `up`.
struct SwiGlu {
  ConstTensor in;
  Tensor out;
  bool is_gelu = false;  // GeGLU: the tanh form of gelu stands for silu.

  constexpr Extent extent() const { return out.extent(2); }
};

struct SwiGluBackward {
  ConstTensor in;
  ConstTensor grad_output;
  Tensor grad_input;
  bool is_gelu = false;

  constexpr Extent extent() const { return grad_output.extent(4); }
};

struct Operand {
  ConstTensor matrix;
  bool transposed = false;
  // Not 0 for weights. It changes when they do, so a device may cache a packed copy under it.
  Index version = 0;
  // Weights that only a few rows at a time read, as when text is generated.
  bool is_for_decoding = false;

  constexpr Index rows() const { return transposed ? matrix.columns : matrix.rows; }
  constexpr Index columns() const { return transposed ? matrix.rows : matrix.columns; }
  Operand block(Range some_rows, Range some_columns) const {
    return {
        transposed ? matrix.block(some_columns, some_rows) : matrix.block(some_rows, some_columns),
        transposed};
  }
};

// Elements from one product of a batch to the next.
struct BatchStrides {
  Index left = 0;
  Index right = 0;
  Index out = 0;
};

// out = epilogue(left * right), summed in fp32. `out` has the type of `left`, or fp32. Unless there
// is a batch, `right` may have another type, and is converted to that of `left` as it is read.
struct Matmul {
  Operand left;
  Operand right;
  Tensor out;
  bool accumulate = false;  // Add the product to `out`. There is then no epilogue.
  Epilogue epilogue;
  bool tf32 = false;  // A GPU may round fp32 operands to ten bits of fraction.
  Index batch = 1;    // The number of products. If it is above 1, there is no epilogue.
  BatchStrides next;
  // The epilogue's bias in the operands' 16-bit type, which cuBLASLt needs. May be empty.
  ConstTensor working_bias;

  constexpr Index depth() const { return left.columns(); }
};

// Zeroes values with probability `rate` and scales up the rest. The mask of a row depends only on
// the key and on first_row + row, so the backward pass runs the same op, and no mask is stored.
struct Dropout {
  ConstTensor in;
  Tensor out;
  float rate = 0;
  Key key;
  Index first_row = 0;

  constexpr Extent extent() const { return out.extent(); }
};

}  // namespace lockstep::ops
