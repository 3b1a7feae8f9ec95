#pragma once

#include <future>
#include <vector>

#include "ops/base/types.h"

namespace lockstep {

// Calls `work` with each number of the range, on so many threads.
template <class Work>
void for_each_in_parallel(Range numbers, int threads, const Work& work) {
  std::vector<std::future<void>> parts(threads);
  for (int part = 0; part < threads; ++part) {
    parts[part] = std::async(std::launch::async, [&, own = piece_of(numbers, part, threads)] {
      for (Index number = own.begin; number < own.end; ++number) work(number);
    });
  }
  for (std::future<void>& part : parts) part.get();
}

}  // namespace lockstep
