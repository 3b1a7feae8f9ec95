// ops/math/ for threads that hold kCount values. variants.cuh includes this once for each count.

using Real = Reals<kCount>;
using Word = Words<kCount>;
#include "ops/math/all.inl"

template <class At>
LOCKSTEP_LANES Terms terms(const SumBands& op, Index row, At at) {
  return {at.load(op.firsts, row), op.seconds.empty() ? Real(0.0F) : at.load(op.seconds, row)};
}

// A template cannot choose a namespace, but it can choose this.
struct Math {
  template <class Chosen, class At>
  static LOCKSTEP_LANES void apply_at(const Chosen& op, Index row, At at) {
    apply(op, place_of(op, row), at);
  }
  template <class Chosen, class At>
  static LOCKSTEP_LANES Terms terms_at(const Chosen& op, Index row, At at) {
    return terms(op, row, at);
  }
  template <class... Arguments>
  static LOCKSTEP_LANES void update_at(const Arguments&... arguments) {
    update(arguments...);
  }
};
