#pragma once

#include <set>

#include "src/infer/replica.h"
#include "src/monitor/scores.h"

namespace lockstep {

// Every rank calls it. Blocks of a fixed size are dealt out and added up in order, so each sample
// counts once and the number of ranks changes no bit.
Scores evaluate(const Job& job, Replica& replica, const Dataset& data, Index block);

// The passes that `evaluate` makes, but for those at the ragged end of streams.
std::set<PassShape> evaluation_passes(const Task& task, const Dataset& data, Index block);

}  // namespace lockstep
