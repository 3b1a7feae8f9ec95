#pragma once

#include "ops/base.h"

namespace lockstep::ops {

struct Zero {
  Bytes bytes;
};

// Either side may be host memory. Unless that is a HostBuffer, the copy may block.
struct Copy {
  ConstBytes from;
  Bytes to;
};

struct Add {
  ConstFloats left;
  ConstFloats right;
  Floats out;

  constexpr Extent extent() const { return {1, std::ssize(out)}; }
};

enum class Summand { kValue, kSquare };

// *total += the sum, taken in an order that depends on the length alone.
struct AddUp {
  Summand summand = Summand::kValue;
  ConstFloats values;
  double* total = nullptr;
};

}  // namespace lockstep::ops
