#pragma once

#include "io/keras_file.h"
#include "src/convert/keras/description.h"
#include "src/model/model.h"

namespace lockstep {

// Maps the file's weights to the model's parameters. Refuses missing, misshapen or extra weights.
// `described` is empty for a file that holds only weights.
std::vector<io::NamedArray> match_keras_weights(io::KerasFile file, const Model& model,
                                                const std::vector<KerasModel::Weighted>& described);

}  // namespace lockstep
