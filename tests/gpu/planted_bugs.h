#pragma once

namespace lockstep::test {

enum class Bug {
  kNone,
  kPastTheEnd,
  kPastSharedEnd,
  kMisaligned,
  kUnwrittenShared,
  kNoBarrier,
  kEarlyExit,
  kDivergentShuffle,
  kSameTarget,
  kBlocksOverlap,
  kHugeGrid
};

// Reverses 256 values through shared memory.
void reverse_256(Bug bug, void* stream, const float* in, float* out);

}  // namespace lockstep::test
