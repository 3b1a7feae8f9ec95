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

enum class Summand { kValue, kSquare };

// *total += the sum of fp32 values, taken in an order that depends on the length alone.
struct AddUp {
  Summand summand = Summand::kValue;
  ConstTensor values;
  double* total = nullptr;
};

// Where an op leaves one or two fp32 sums for each column, taken over all its rows.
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
