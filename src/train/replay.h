#pragma once

#include "io/file.h"
#include "src/job/job.h"

namespace lockstep {

struct ReplaySettings {
  std::string store;
  io::Path init;
  io::Path out;
  Index rounds = 0;  // 0 stands for all that there are.
  Index threads = 0;
};

// Rebuilds the shared weights of a run from its first weights and its store, and writes them.
void replay(const Job& job, const ReplaySettings& settings);

}  // namespace lockstep
