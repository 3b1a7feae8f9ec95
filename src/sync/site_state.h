#pragma once

#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep {

// How one site has taken part in the rounds so far.
struct Attendance {
  Index rounds = 0;
  Index samples = 0;
  Index samples_left_out = 0;   // Its share of the rounds that closed without it.
  std::vector<Range> absences;  // Those rounds.
};

// Where a site stands in its run. Checkpoints keep it.
struct SiteState {
  std::string run;       // The digest of the store's run.json. Empty if the job is no site.
  Index round = 0;       // The last that has moved the global weights.
  bool is_open = false;  // The next has begun, and a resume must send its update again.
  std::vector<Attendance> sites;
};

}  // namespace lockstep
