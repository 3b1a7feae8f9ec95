#pragma once

#include "src/data/training/train_data.h"

namespace lockstep {

// The weight of each class, as --class-weights gives them. Empty for an empty text.
std::vector<float> class_weights_for(const std::string& text, const TrainData& data);

std::string describe_class_weights(const std::vector<float>& weights, const Task& task);

}  // namespace lockstep
