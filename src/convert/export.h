#pragma once

#include "src/checkpoint/saved_model.h"

namespace lockstep {

// The types of safetensors, by PyTorch's names.
inline constexpr std::array<Named<std::string_view>, 4> kTorchTypes{
    {{"float32", "F32"}, {"bfloat16", "BF16"}, {"float16", "F16"}, {"float64", "F64"}}};

// Refuses values that would be infinite in that type.
std::vector<float> checked_for(std::string_view type, std::vector<float> values,
                               const std::string& name);

// Writes the weights under our own names, with the model's text among the metadata. With no type,
// they stay fp32.
void export_safetensors(const io::Checkpoint& checkpoint, std::string_view type,
                        const io::Path& out);

// One file of the kind that `import` writes.
void export_checkpoint(const io::Checkpoint& checkpoint, const io::Path& out);

}  // namespace lockstep
