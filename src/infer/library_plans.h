#pragma once

#include <set>

#include "src/infer/replica.h"

namespace lockstep {

struct PlanChoice {
  std::vector<std::string> plain;  // The names of the ops that take the fallback path, sorted.
  std::vector<std::string> notes;  // Why they do.
};

// Has the replica's device adopt its libraries' plans for the ops of such passes. An op takes the
// plain way on all ranks if its plan is missing or wrong on any, or if `kept_plain` names it. Every
// rank calls this with the same passes, so that a shard's bits do not depend on which rank has it.
PlanChoice choose_plans(const Job& job, Replica& replica, const std::set<PassShape>& passes,
                        const std::vector<std::string>& kept_plain = {});

}  // namespace lockstep
