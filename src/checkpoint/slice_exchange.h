#pragma once

#include <map>

#include "io/checkpoint.h"
#include "src/job/job.h"
#include "src/model/state_dict.h"

namespace lockstep {

// Brings tensors whose values lie on several ranks to the ranks that save them, so that files hold
// whole arrays however the state was divided. It works in rounds: in each, every reader gets the
// next piece of its arrays, and so all readers write their files at the same time.
class SliceExchange {
 public:
  using Slices = std::vector<StateTensor::Slice>;

  SliceExchange(const Job& job, Transport& transport, Stream& stream)
      : job_(job), transport_(transport), stream_(stream) {}

  // The reader and all that hold slices call it, in one order. The reader must then read its arrays
  // in that order, once each and by their stored pieces, while this object lives.
  void add(io::NamedArray& array, Slices slices, int reader);
  // Every rank calls it, once it has read its own.
  void serve_the_rest();

 private:
  struct Request {
    std::shared_ptr<const Slices> slices;
    Range piece;
  };

  void run_round(Floats out);

  const Job& job_;
  Transport& transport_;
  Stream& stream_;
  std::map<int, std::vector<Request>> requests_;  // By reader.
  size_t rounds_ = 0;
  size_t round_ = 0;
  std::map<int, std::vector<float>> outgoing_;  // By reader.
};

}  // namespace lockstep
