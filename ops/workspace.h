#pragma once

#include "ops/tensor.h"

namespace lockstep::ops {

// A bump allocator over some memory. With no memory, it only counts the bytes needed.
class Workspace {
 public:
  Workspace() = default;
  explicit Workspace(Bytes memory) : memory_(memory) {}

  std::byte* take(Index bytes) {
    constexpr Index kAlignment = 256;
    std::byte* piece = memory_.empty() ? nullptr : memory_.data() + used_;
    used_ += round_up(bytes, kAlignment);
    return piece;
  }
  Tensor matrix(DType type, Index rows, Index columns) {
    return {take(rows * columns * element_bytes(type)), type, rows, columns};
  }
  Index used() const { return used_; }

 private:
  Bytes memory_;
  Index used_ = 0;
};

}  // namespace lockstep::ops
