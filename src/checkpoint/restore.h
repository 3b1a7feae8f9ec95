#pragma once

#include "src/checkpoint/part_store.h"
#include "src/model/parameters.h"

// Only the leader reads a checkpoint, so that no other rank needs to see its files. Every rank
// calls the functions that take a group.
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

// Gives this rank's workers their state, after PartStore::locate. `list_state` is called once a
// worker has its position, which decides what it has. Returns how many of all workers have none.
Index restore_workers(const Job& job, PartStore& parts, const std::vector<WorkerState>& workers,
                      const std::function<StateDict()>& list_state, Stream& stream);

}  // namespace lockstep
