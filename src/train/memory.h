#pragma once

#include "src/infer/footprint.h"
#include "src/train/definition.h"

namespace lockstep {

// How a run uses its memory. None of these choices changes a bit, so they follow what is free.
struct RunMemory {
  Capacity capacity;
  std::string why_partition;    // Empty if there is none.
  size_t blocks = 0;            // Those that can be recomputed.
  bool takes_snapshot = false;  // A save copies the state, and training goes on meanwhile.
  std::vector<Op> library_ops;  // For choose_plans.
  MemoryBudget budget;
  Footprint footprint;  // Only the leader has it.
  std::string refusal;  // If the run does not fit: why, and the flags that would make it.

  std::string describe() const;
};

// Every rank calls it. It takes none of the device's memory.
RunMemory plan_memory(const Job& job, const Hardware& hardware, const RunDefinition& defined);

}  // namespace lockstep
