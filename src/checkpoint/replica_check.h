#pragma once

#include "io/checkpoint.h"
#include "src/job/job.h"
#include "src/model/state_dict.h"

namespace lockstep {

// An array that is read from the device, a piece at a time, whenever its values are asked for.
io::NamedArray array_on_device(const StateTensor& tensor, Stream& stream);

// The digest by which ranks compare their weights: of the fp32 tensors under model/, or of their
// working copies if those are all that the ranks have in common.
std::string replica_digest(const StateDict& state, Stream& stream);

// Every rank calls it. It fails unless all have the same weights, and names a rank outside the
// majority.
void check_replicas(const Job& job, const StateDict& state, Stream& stream, Index step);

}  // namespace lockstep
