#pragma once

#include "src/model/program.h"

namespace lockstep {

// Lays a program's buffers out in one block of memory. Those that are never alive at the same time
// share it.
struct MemoryPlan {
  MemoryPlan() = default;
  MemoryPlan(const Program& program, Index samples, Index chunk_rows);

  std::vector<Index> offsets;  // Each buffer's offset, in bytes.
  Index bytes = 0;
};

}  // namespace lockstep
