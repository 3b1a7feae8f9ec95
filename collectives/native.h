#pragma once

#include "collectives/allreduce.h"

namespace lockstep {

// A library's own allreduce. It does not say what it sends, so the bytes are counted as a ring's.
class NativeAllreduce : public Allreduce {
 public:
  explicit NativeAllreduce(int ranks) : ranks_(ranks) {}

  void start(const Reduction& reduction) final {
    bytes_sent_ += bytes_to_send(reduction.method, std::ssize(reduction.output));
    launch(reduction);
  }

  // The library blocks, or puts all its work on the stream, so nothing is left for the host.
  bool progress() final { return false; }
  bool is_idle() const final { return true; }
  void finish() final {}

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
