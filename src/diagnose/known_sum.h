#pragma once

#include "collectives/communicator.h"
#include "ops/buffer.h"

namespace lockstep {

// A vector on each rank whose sum every rank can work out alone: a check for any allreduce.
class KnownSum {
 public:
  KnownSum(const ProcessGroup& group, Device& device, Stream& stream, Index length);

  Floats output() const { return output_.span(); }

  // Every rank calls it. Sums the vectors in place in `values`, and returns the norm of the error
  // as a share of that of the sum, or for a vote the share of wrong signs. It is infinite if the
  // ranks' bits differ. A reduce-scatter is followed by an all-gather.
  double error_of(Communicator& communicator, const Method& method, Floats values);
  double allowed_error(const Method& method) const;

 private:
  const ProcessGroup& group_;
  Stream& stream_;
  Buffer<float> input_;
  Buffer<float> output_;
};

Method scatter_with(Codec codec, const ProcessGroup& group, const Device& device);

}  // namespace lockstep
