#pragma once

#include "collectives/method.h"
#include "ops/base/types.h"
#include "ops/random.h"

namespace lockstep {

// One vector to sum. With more shards than ranks, it takes several turns, in each of which a rank
// adds one shard. Every rank takes part in every turn, with or without a shard.
struct Reduction {
  Method method;
  Floats input;   // Left unchanged, unless it is also the output.
  Floats output;  // May be the input if there is only one turn.
  Key key;
  Index first_block = 0;  // Its offset in a longer vector, so that each block has its own rotation.
  int turn = 0;

  // `range` must begin at a multiple of kBlock.
  Reduction part(Range range) const {
    return {
        method, slice(input, range), slice(output, range), key, first_block + range.begin / kBlock,
        turn};
  }
};

// The engine behind a Communicator, which runs on that one's stream. All ranks start the same
// reductions in the same order, and leave their memory alone until `finish` returns.
class Allreduce {
 public:
  virtual ~Allreduce() = default;

  virtual Floats register_buffer(Index /*values*/) { return {}; }

  virtual void start(const Reduction& reduction) = 0;

  // Does what can be done without waiting. Returns whether anything moved.
  virtual bool progress() = 0;
  // Whether `finish` would return at once.
  virtual bool is_idle() const = 0;

  // Returns once later work on the stream may use every output.
  virtual void finish() = 0;

  // The same two for only so many reductions, counted from the first that it ever started.
  virtual bool has_done(Index /*reductions*/) const { return is_idle(); }
  virtual void finish_first(Index /*reductions*/) { finish(); }

  virtual Index bytes_to_send(const Method& method, Index length) = 0;
  virtual Index bytes_sent() const = 0;
};

}  // namespace lockstep
