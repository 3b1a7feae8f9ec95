#pragma once

#include "ops/tensor.h"

namespace lockstep::ops {

struct Zero {
  Bytes bytes;
};

// Either side may be host memory. Unless that is a HostBuffer, the copy may block.
struct Copy {
  ConstBytes from;
  Bytes to;
};

// out = alpha * x + beta * y, between any types. `out` may be the same memory as either.
struct Axpby {
  Tensor out;
  float alpha = 1;
  ConstTensor x;
  float beta = 0;
  ConstTensor y;  // May be empty.
  Tensor copy;    // Receives the result too. May be empty.
  // If set, each row of x is first divided by the root of its entry here, which is its norm.
  const double* squares = nullptr;

  constexpr Extent extent() const { return out.extent(); }
};

enum class Summand { kValue, kSquare };

// *total += the sum of fp32 values, taken in an order that depends on the length alone.
struct ReduceSum {
  Summand summand = Summand::kValue;
  ConstTensor values;
  double* total = nullptr;
};

// out[i] = the sum of the squares of row i. Both are fp32. A row's sum does not depend on the
// others.
struct RowSquares {
  ConstTensor values;
  Tensor out;

  constexpr Extent whole_rows() const { return values.extent(); }
};

// The output of a column reduction: one or two fp32 sums over all rows, for each column.
struct ColumnTotals {
  Extent extent;
  Tensor first;
  Tensor second;            // May be empty.
  bool accumulate = false;  // Add to what is there.
};

template <class T>
concept ColumnOp = requires(const T& op) {
  op.totals();
};

struct ColumnSums {
  ConstTensor matrix;
  Tensor sums;
  bool accumulate = false;

  ColumnTotals totals() const { return {matrix.extent(), sums, {}, accumulate}; }
};

}  // namespace lockstep::ops
