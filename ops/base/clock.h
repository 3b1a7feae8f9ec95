#pragma once

#include <chrono>

namespace lockstep {

// Seconds since an arbitrary moment; never jumps.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace lockstep
