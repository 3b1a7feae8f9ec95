#pragma once

#include "io/checkpoint.h"
#include "src/job/job.h"
#include "src/model/state_dict.h"

// Only the leader reads a checkpoint, so that no other rank needs to see the file. Every rank calls
// the functions that take a group.
namespace lockstep {

// Gives every rank the leader's texts, its list of arrays, and those values that it has loaded.
void share_checkpoint(const ProcessGroup& group, io::Checkpoint& checkpoint);

io::Checkpoint read_shared_model(const Job& job, const io::Path& path);

// Refuses a checkpoint that lacks a tensor of the state, or has it in another shape.
void check_holds(const io::Checkpoint& checkpoint, const StateDict& state);

// Fills the state from the leader's checkpoint, a piece of one tensor at a time.
void restore(const ProcessGroup& group, const io::Checkpoint& checkpoint, const StateDict& state,
             Stream& stream);

}  // namespace lockstep
