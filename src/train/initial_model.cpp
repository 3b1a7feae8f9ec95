#include "src/train/initial_model.h"

#include "src/infer/int8/weights.h"

namespace lockstep {
namespace {

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

}  // namespace

void inherit_model(const SavedModel& initial, const cli::Flags& flags, TrainSettings& settings) {
  if (!flags.given("loss")) settings.loss = initial.task.loss;
  if (!flags.given("context") && initial.task.vocabulary)
    settings.data.text.context = initial.task.input.front();
  if (flags.given("model")) return;
  std::vector<LayerSpec> layers = parse_model(initial.settings.at("model"));
  if (settings.replace_last) {
    if (layers.back().kind != "dense")
      refuse(
          "--replace-last: the model of --init ends with {}, not with dense. Give the new one as "
          "--model.",
          layers.back().kind);
    layers.back().arguments.front().value = "outputs";
  }
  settings.model = spell(layers);
}

std::vector<std::string> load_initial_weights(io::Checkpoint initial, bool replace_last,
                                              Replica& replica) {
  dequantize(initial);
  std::vector<io::NamedArray>& arrays = initial.arrays;
  std::erase_if(arrays,
                [](const io::NamedArray& array) { return !array.path.starts_with("model/"); });
  if (replace_last && !arrays.empty()) {
    std::erase_if(arrays, [last = folder_of(arrays.back().path)](const io::NamedArray& array) {
      return array.path.starts_with(last);
    });
  }
  std::vector<std::string> fresh;
  Parameters& parameters = replica.model.parameters();
  for (const Parameter* parameter : parameters.all()) {
    const auto found = std::ranges::find(arrays, "model/" + parameter->name, &io::NamedArray::path);
    if (found == arrays.end() && replace_last && arrays.empty()) {
      fresh.push_back(parameter->name);
      continue;
    }
    if (found == arrays.end())
      refuse("--init: {} has no {}, which --model needs.", initial.name, parameter->name);
    if (found->shape != parameter->shape) {
      refuse("--init: {} has {} as {}, and the model needs {}.{}", initial.name, parameter->name,
             format_shape(found->shape), format_shape(parameter->shape),
             replace_last ? "" : " If that is the last layer, add --replace-last.");
    }
    replica.stream->copy(found->values, slice(parameters.values(), parameter->range));
    replica.stream->synchronize();
    arrays.erase(found);
  }
  parameters.refresh_working_copy(*replica.stream);
  if (!arrays.empty())
    refuse("--init: {} has /{}, for which --model has no place.", initial.name,
           printable(arrays.front().path));
  return {fmt::format("the weights start from {}{}.", initial.name,
                      fresh.empty() ? "" : ", except for " + printable(join(fresh, ", ")))};
}

}  // namespace lockstep
