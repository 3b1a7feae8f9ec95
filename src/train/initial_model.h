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

// Refuses weights that the model has no place for, and places that get none, except at its end if
// the last layer is replaced. Returns notes for the user.
std::vector<std::string> load_initial_weights(io::Checkpoint initial, bool replace_last,
                                              Replica& replica);

}  // namespace lockstep
