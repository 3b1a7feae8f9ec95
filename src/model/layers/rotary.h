#pragma once

#include "src/model/layer.h"
#include "src/model/spec.h"

namespace lockstep {

// The arguments of `attention` for rotary positions.
struct Rope {
  double theta = 0;  // 0: there are none.
  // A factor alone slows all waves. With the rest it is Llama 3's scaling: waves that fit fewer
  // than `low` times into `context` are slowed by it, those that fit more than `high` times are
  // kept, and the rest are blended.
  double factor = 0;
  double low = 0;
  double high = 0;
  Index context = 0;

  static Rope from(LayerArguments& arguments);
  std::string canonical_spec() const;  // With a comma before each argument.
};

// Turns the first `heads` heads of each row, in place.
std::unique_ptr<Layer> make_rotary(const Shape& shape, Index heads, Index head_size,
                                   const Rope& rope);

}  // namespace lockstep
