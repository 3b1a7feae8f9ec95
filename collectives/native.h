#pragma once

#include "collectives/allreduce.h"

namespace lockstep {

// A library's own allreduce. It does not say what it sends, so the count is that of a ring.
class NativeAllreduce : public Allreduce {
 public:
  explicit NativeAllreduce(int ranks) : ranks_(ranks) {}

  void start(const Reduction& reduction) final {
    bytes_sent_ += bytes_to_send(reduction.method, std::ssize(reduction.output));
    launch(reduction);
  }

  Index bytes_to_send(const Method& method, Index length) final {
    return length * (method.codec == Codec::kFp32 ? 4 : 2) * 2 * (ranks_ - 1) / ranks_;
  }

  Index bytes_sent() const final { return bytes_sent_; }

 private:
  virtual void launch(const Reduction& reduction) = 0;

  int ranks_;
  Index bytes_sent_ = 0;
};

}  // namespace lockstep
