#pragma once

#include "src/checkpoint/saved_model.h"

namespace lockstep {

// What an exported file says of its model: the layers, how to prepare the inputs, and what the
// outputs mean. `is_whole` says that the file itself does all that comes before and after the
// layers.
std::map<std::string, std::string> model_card(const SavedModel& saved, bool is_whole);

}  // namespace lockstep
