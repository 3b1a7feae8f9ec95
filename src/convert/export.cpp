#include "src/convert/export.h"

#include "io/safetensors.h"
#include "src/convert/model_card.h"

namespace lockstep {

std::vector<float> checked_for(std::string_view type, std::vector<float> values,
                               const std::string& name) {
  const auto overflows = [](float value) { return std::isinf(from_fp16(to_fp16(value))); };
  if (type == "F16" && std::ranges::any_of(values, overflows))
    refuse("{} has a value that is too large for fp16. Use --dtype bf16.", name);
  return values;
}

void export_safetensors(const io::Checkpoint& checkpoint, std::string_view type,
                        const io::Path& out) {
  constexpr std::string_view kWeights = "model/";
  std::vector<io::TensorToWrite> tensors;
  for (const io::NamedArray& array : checkpoint.arrays) {
    if (!array.path.starts_with(kWeights)) continue;
    std::string name = array.path.substr(kWeights.size());
    std::ranges::replace(name, '/', '.');
    tensors.push_back({name, std::string(type.empty() ? "F32" : type), array.shape,
                       [&, name] { return checked_for(type, array.read_all(), name); }});
  }
  io::write_safetensors(out, tensors, model_card(SavedModel::read_from(checkpoint), false));
}

void export_checkpoint(const io::Checkpoint& checkpoint, const io::Path& out) {
  io::Checkpoint model{.kind = "weights", .arrays = checkpoint.arrays};
  SavedModel::read_from(checkpoint).write_to(model);
  io::write_checkpoint(out, model);
}

}  // namespace lockstep
