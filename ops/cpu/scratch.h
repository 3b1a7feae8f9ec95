#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "ops/tensor.h"

namespace lockstep::ops::cpu {

// Reusable memory. It grows to the largest request, so it allocates only in a run's first step.
class Scratch {
 public:
  // The contents are lost when it grows.
  template <class T = float>
  std::span<T> take(Index count) {
    if (const Index bytes = round_up(count * Index{sizeof(T)}, kCacheLine); bytes > bytes_) {
      memory_.reset(std::aligned_alloc(kCacheLine, bytes));
      bytes_ = memory_ ? bytes : 0;
      if (!memory_) throw std::bad_alloc();
    }
    return {static_cast<T*>(memory_.get()), static_cast<size_t>(count)};
  }

  Tensor matrix(DType type, Index rows, Index columns) {
    return {take<std::byte>(rows * columns * element_bytes(type)).data(), type, rows, columns};
  }

 private:
  static constexpr Index kCacheLine = 64;
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Free> memory_;
  Index bytes_ = 0;
};

}  // namespace lockstep::ops::cpu
