#pragma once

#include "io/checkpoint.h"
#include "src/job/job.h"
#include "src/model/parameters.h"

// Only the leader reads a checkpoint, so that no other rank needs to see the file. Every rank calls
// the functions that take a group.
namespace lockstep {

// Gives every rank the leader's texts and its list of arrays, without their values.
void share_checkpoint(const ProcessGroup& group, io::Checkpoint& checkpoint);

io::Checkpoint open_shared_model(const Job& job, const io::Path& path);

// Tells parameters the types that the checkpoint has them in, so that frozen ones need no more.
void take_stored_types(const Parameters& parameters, const io::Checkpoint& checkpoint);

// Refuses a checkpoint that lacks a tensor of the state, or has it in another shape.
void check_holds(const io::Checkpoint& checkpoint, const StateDict& state);

// Fills the state from the leader's checkpoint, a piece of one tensor at a time.
void restore(const ProcessGroup& group, const io::Checkpoint& checkpoint, const StateDict& state,
             Stream& stream);

}  // namespace lockstep
