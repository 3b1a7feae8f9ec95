#pragma once

#include "collectives/method.h"
#include "ops/base/types.h"
#include "ops/random.h"

namespace lockstep {

// One turn of one vector. Every rank takes part in every turn, with or without a shard.
struct Reduction {
  Method method;
  Floats input;   // Left unchanged, unless it is also the output.
  Floats output;  // May be the input if there is only one turn.
  Key key;
  Index first_block = 0;  // Makes the rotations of vectors that share a key differ.
  int turn = 0;

  // `range` begins at a whole block.
  Reduction part(Range range) const {
    return {
        method, slice(input, range), slice(output, range), key, first_block + range.begin / kBlock,
        turn};
  }
};

// Sums vectors over a group of ranks, on one stream. All ranks start the same reductions in the
// same order, and leave their memory alone until `finish` returns.
class Allreduce {
 public:
  virtual ~Allreduce() = default;

  // Memory in which it sums fp32 in place without copying, or none. All ranks ask together, once.
  virtual Floats register_buffer(Index /*values*/) { return {}; }

  virtual void start(const Reduction& reduction) = 0;

  // Does what can be done without waiting. Says whether anything moved.
  virtual bool progress() = 0;

  // Returns once later work on the stream may use every output.
  virtual void finish() = 0;

  // What this rank sends for a vector, over all turns.
  virtual Index bytes_to_send(const Method& method, Index length) = 0;

  // What this rank has sent so far.
  virtual Index bytes_sent() const = 0;
};

}  // namespace lockstep
