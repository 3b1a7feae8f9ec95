#pragma once

#include "src/model/model.h"

namespace lockstep {

// A line for each layer, with its shape and its number of parameters.
std::string layer_table(const Model& model, const Shape& input);

}  // namespace lockstep
