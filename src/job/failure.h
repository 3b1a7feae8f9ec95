#pragma once

#include <string>
#include <vector>

namespace lockstep {

// Why a job ends before its time.
struct Failure {
  std::string message;
  bool is_lost_rank = false;    // Another start may well succeed. Any other failure would repeat.
  std::vector<int> lost_ranks;  // Where they are known.
};

}  // namespace lockstep
