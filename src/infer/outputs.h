#pragma once

#include "src/data/task.h"

namespace lockstep {

// Turns a sample's outputs into probabilities, or into the user's units.
void interpret(const Task& task, ConstFloats outputs, std::span<double> out);

}  // namespace lockstep
