#pragma once

#include "io/keras_file.h"
#include "src/convert/keras/description.h"
#include "src/model/model.h"

namespace lockstep {

// The model's arrays, from the file's. Refuses weights that are missing, misshapen or left over.
// `described` is empty for a file of weights alone.
std::vector<io::NamedArray> match_keras_weights(io::KerasFile file, const Model& model,
                                                const std::vector<KerasModel::Weighted>& described);

}  // namespace lockstep
