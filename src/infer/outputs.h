#pragma once

#include "src/data/task.h"

namespace lockstep {

// Whether one logistic output stands for two classes that have names.
bool is_two_classes(const Task& task);

// Turns a sample's outputs into probabilities, or into the user's units.
void interpret(const Task& task, ConstFloats outputs, std::span<double> out);

}  // namespace lockstep
