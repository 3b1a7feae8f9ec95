#pragma once

#include "src/checkpoint/saved_model.h"
#include "src/infer/replica.h"
#include "src/train/settings.h"

// What --init does.
namespace lockstep {

// Leaves in the checkpoint the arrays that the model starts from. Refuses weights that it has no
// place for, and places that get none, except at its end if the last layer is replaced.
void select_initial_weights(io::Checkpoint& initial, const TrainSettings& settings,
                            const Model& model, Notes& notes);

// Every rank calls it, with a checkpoint that has been through the function above. The parameters
// that it lacks are drawn from `key`. Returns a note for the user.
std::string load_initial_weights(const Job& job, const io::Checkpoint& initial, Key key,
                                 Replica& replica);

// For SaveOptions::frozen. Those that are not in `source` were drawn from `key`.
io::Checkpoint originals_of_frozen(const Parameters& parameters, const io::Checkpoint& source,
                                   Key key);

// Those of the checkpoint if it has them, and otherwise those that the parameter's key draws.
io::NamedArray first_values_of(const Parameter& parameter, const io::Checkpoint& source, Key key);

}  // namespace lockstep
