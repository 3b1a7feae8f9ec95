#pragma once

#include "ops/cuda/stream.h"

namespace lockstep::ops::cuda {

// Runs the plan twice and the fallback once, at full size on random operands. Returns a sentence on
// what is wrong, or "" if the plan is deterministic and agrees with the fallback.
std::string fault_of(const Plan& plan, const Op& op, Device& device, CudaStream& stream);

}  // namespace lockstep::ops::cuda
