#pragma once

#include "src/checkpoint/part_store.h"

// --from. The checkpoints that a run leaves behind are first linked into a subfolder with their
// parts, and the files that it goes on with are put in a journal. One rename of that journal then
// decides: a start that finds it finished completes the job, and otherwise nothing has changed.
namespace lockstep {

// Every rank calls it, with its own path of the checkpoint. Returns notes for the user.
std::vector<std::string> go_back(const Job& job, RunFolder* folder, const PartStore& parts,
                                 const io::Path& from, const TrainState& state);

// For a start that resumes from the checkpoint of this name. Replaces a best.h5 that is missing or
// damaged, and returns notes for the user.
std::vector<std::string> repair_best(RunFolder& folder, const std::string& resumed,
                                     const TrainState& state);

// The folder of the run that a checkpoint belongs to, also if that has abandoned it.
io::Path run_folder_of(const io::Path& checkpoint);

// Completes or undoes what a killed job began. Returns whether it undid anything.
bool recover_going_back(const RunFolder& folder);

// Whether this is a job that went back before it was restarted, and must not do it again.
bool has_gone_back(const RunFolder& folder);

}  // namespace lockstep
