#pragma once

#include "src/model/pass.h"

namespace lockstep {

// What follows a layer's products: a bias for each unit, and an activation that never falls. Taking
// the largest of some values commutes with both, so a max pool may apply them in the layer's place,
// to fewer values.
struct Finish {
  const Parameter* bias = nullptr;
  ops::Activation activation = ops::Activation::kIdentity;

  ConstFloats bias_values() const { return bias != nullptr ? bias->values : ConstFloats(); }
  bool keeps_output() const { return activation != ops::Activation::kIdentity; }

  bool absorb(ops::Activation next) {
    if (keeps_output() || !slope_from_output(next)) return false;
    activation = next;
    return true;
  }

  void forward(const Pass& pass, Floats values, Index units) const {
    if (bias != nullptr || keeps_output())
      pass.stream.run(ops::Activate{activation, values, bias_values(), values, units});
  }

  void backward(const Pass& pass, ConstFloats output, Floats gradient) const {
    if (keeps_output()) pass.stream.run(ops::ActivateBackward{activation, output, gradient});
    if (bias != nullptr)
      pass.stream.run(ops::ColumnSums{gradient, bias->gradient, pass.accumulate});
  }
};

}  // namespace lockstep
