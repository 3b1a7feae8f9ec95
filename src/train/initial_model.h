#pragma once

#include "src/checkpoint/saved_model.h"
#include "src/infer/replica.h"
#include "src/train/train_data.h"

// What --init does.
namespace lockstep {

// Takes the model, the loss and the context where no flag gives them.
void inherit_model(const SavedModel& initial, const cli::Flags& flags, TrainSettings& settings);

// Lockstep's own defaults would wreck a pretrained model in a few steps. Returns notes for the
// user.
std::vector<std::string> take_fine_tuning_defaults(const cli::Flags& flags,
                                                   TrainSettings& settings);

// Leaves in the checkpoint the arrays that the model starts from. Refuses weights that it has no
// place for, and places that get none, except at its end if the last layer is replaced.
void select_initial_weights(io::Checkpoint& initial, bool replace_last, const Model& model);

// Every rank calls it, with a checkpoint that has been through the function above. The parameters
// that it lacks are drawn from `key`. Returns a note for the user.
std::string load_initial_weights(const Job& job, const io::Checkpoint& initial, Key key,
                                 Replica& replica);

// For SaveOptions::frozen. Those that are not in `source` were drawn from `key`.
io::Checkpoint originals_of_frozen(const Parameters& parameters, const io::Checkpoint& source,
                                   Key key);

}  // namespace lockstep
