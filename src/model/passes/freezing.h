#pragma once

#include "src/model/parameters.h"

namespace lockstep {

// Marks the parameters that a pattern names, and refuses one that names none. It may be a kind of
// layer, or a shell pattern for the name of a parameter, of its layer or of a block around it.
void freeze_matching(const std::vector<Parameter*>& parameters, const std::string& pattern);

}  // namespace lockstep
