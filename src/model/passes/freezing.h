#pragma once

#include "src/model/parameters.h"

namespace lockstep {

// A pattern is a kind of layer, or a name with the wildcards of the shell. It also names all that
// lies below. [1-16] stands for the numbers from 1 to 16.
bool is_named_by(const std::string& name, const std::string& pattern);

void freeze_parameter(Parameter& parameter, std::string_view flag);
// Refuses a pattern that matches nothing.
void freeze_matching(const std::vector<Parameter*>& parameters, const std::string& pattern);

// What trains and what is frozen, for the user. Empty if all trains.
std::string describe_frozen(const Parameters& parameters);

}  // namespace lockstep
