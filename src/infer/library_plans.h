#pragma once

#include "ops/device.h"
#include "src/job/job.h"

namespace lockstep {

struct PlanChoice {
  std::vector<std::string> plain;  // The names of the ops that take the fallback path, sorted.
  std::vector<std::string> notes;  // Why they do.
};

// Has the device adopt its libraries' plans for these ops. An op takes the fallback on all ranks if
// its plan is missing or wrong on any, or if `kept_plain` names it. Every rank calls this with the
// same ops, so that a shard's bits do not depend on which rank has it. Checking a plan takes memory
// for its operands, so call it before the model takes its own.
PlanChoice choose_plans(const Job& job, Device& device, std::span<const Op> ops,
                        const std::vector<std::string>& kept_plain = {});

}  // namespace lockstep
