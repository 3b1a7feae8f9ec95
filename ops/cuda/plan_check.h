#pragma once

#include "ops/cuda/stream.h"

namespace lockstep::ops::cuda {

// Runs the plan twice and the plain lowering once, at full size and on made-up operands. Returns a
// sentence on what is wrong with the plan, or nothing if it repeats its bits and the two agree.
std::string fault_of(const Plan& plan, const Op& op, Device& device, CudaStream& stream);

}  // namespace lockstep::ops::cuda
