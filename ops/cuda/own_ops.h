#pragma once

#include <algorithm>

#include "ops/random.h"
#include "ops/tensor.h"

// Ops that only this back end needs, as steps of the ops in ops/op.h.
namespace lockstep::ops::cuda {

// The second launch of a ColumnOp: adds up the partial sums of its bands of rows.
struct SumBands {
  ConstTensor firsts;
  ConstTensor seconds;  // May be empty.
};

// `in` holds several matrices of the shape of `out`, one below the other. They are added in that
// order, in fp32.
struct SumSlices {
  ConstTensor in;
  Tensor out;
};

// Copies `in`, which may be empty, to the top left of `out`, and zeroes the rest.
struct Pad {
  ConstTensor in;
  Tensor out;
};

// `in` and `out` may have different types.
struct Transpose {
  ConstTensor in;
  Tensor out;
  bool accumulate = false;
};

// Fills `out` with uniform values in [-bound, bound].
struct FillRandomly {
  Tensor out;
  Key key;
  float bound = 1;
};

struct Difference {
  float largest_error = 0;
  float largest_value = 0;
  float squared_errors = 0;  // A NaN shows here.
  float squares = 0;

  constexpr void operator+=(const Difference& other) {
    largest_error = std::max(largest_error, other.largest_error);
    largest_value = std::max(largest_value, other.largest_value);
    squared_errors += other.squared_errors;
    squares += other.squares;
  }
};

struct Compare {
  ConstTensor found;
  ConstTensor expected;
  std::span<Difference> of_blocks;  // One result for each thread block. Its size sets the grid's.
};

}  // namespace lockstep::ops::cuda
