#pragma once

#include <string>
#include <vector>

#include "collectives/process_group.h"
#include "src/model/parameters.h"

// The sparse allreduce has two halves. Here the ranks agree on the rows of each table that any of
// them will touch. Those rows then lie side by side in the gradient, and any allreduce sums them.
namespace lockstep {

// Appends rising ids below `limit`, as a list or as a bitmap, whichever is shorter.
void pack_ids(const std::vector<Index>& ids, Index limit, std::string& message);
// Takes one such set from the front of the message, and appends its ids.
void unpack_ids(std::string_view& message, Index limit, std::vector<Index>& ids);

// Every rank calls it. Replaces each table's `rows` by the sorted union of all ranks', and returns
// the bytes that this rank sent.
Index unite_rows(const ProcessGroup& group, const std::vector<Parameter*>& tables);

}  // namespace lockstep
