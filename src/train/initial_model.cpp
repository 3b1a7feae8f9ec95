#include "src/train/initial_model.h"

#include "src/checkpoint/adapters.h"
#include "src/checkpoint/restore.h"
#include "src/infer/int8/weights.h"

namespace lockstep {
namespace {

// The start of the paths of the output layer's arrays. Only layers without weights may follow it.
std::string output_layer_of(const io::Checkpoint& initial) {
  const Model model = SavedModel::read_from(initial).model();
  const Node* last = &model.graph().last_weighted();
  if (last->canonical_spec.find("tied=true") != std::string::npos)
    refuse(
        "--replace-last: the output layer {} shares its weights with the embedding, so it cannot "
        "start afresh alone.",
        last->name);
  if (last->name.find('/') != std::string::npos ||
      !(last->is(LayerKind::kProduct) || last->word().starts_with("softmax_")))
    refuse(
        "--replace-last: the last weights of the model of --init are those of {}, which is no "
        "output layer of its own.",
        last->name);
  return "model/" + last->name + "/";
}

}  // namespace

void select_initial_weights(io::Checkpoint& initial, const TrainSettings& settings,
                            const Model& model, Notes& notes) {
  const bool replace_last = settings.replace_last;
  if (replace_last && settings.lora.rank > 0)
    refuse("--lora would freeze the new layer of --replace-last. Use --freeze instead.");
  const SavedModel start = SavedModel::read_from(initial);
  if (start.adapters().rank > 0 && start.adapters() != settings.lora) {
    merge_adapters(initial);
    notes.push_back(fmt::format("the adapter of {} is merged into its weights.", initial.name));
  }
  const std::string replaced = replace_last ? output_layer_of(initial) : "";
  dequantize(initial);
  std::vector<io::NamedArray> left = std::exchange(initial.arrays, {});
  if (replace_last)
    std::erase_if(left,
                  [&](const io::NamedArray& array) { return array.path.starts_with(replaced); });
  for (const Parameter* parameter : model.parameters().all()) {
    if (replace_last && left.empty()) break;
    const auto found = std::ranges::find(left, "model/" + parameter->name, &io::NamedArray::path);
    if (found == left.end())
      refuse("--init: {} has no {}, which --model needs.", initial.name, parameter->name);
    if (found->shape != parameter->shape) {
      refuse("--init: {} has {} as {}, and the model needs {}.{}", initial.name, parameter->name,
             format_shape(found->shape), format_shape(parameter->shape),
             replace_last ? "" : " If that is the last layer, add --replace-last.");
    }
    initial.arrays.push_back(std::move(*found));
    left.erase(found);
  }
  for (const io::NamedArray& array : left) {
    if (is_adapter(array.path)) {
      initial.arrays.push_back(array);
      continue;
    }
    refuse("--init: {} has /{}, for which --model has no place.", initial.name,
           printable(array.path));
  }
}

std::string load_initial_weights(const Job& job, const io::Checkpoint& initial, Key key,
                                 Replica& replica) {
  Parameters& parameters = replica.model.parameters();
  std::vector<std::string> fresh;
  StateDict state = parameters.state_dict();
  for (Index number = 0; number < std::ssize(state); ++number) {
    const Parameter& parameter = *parameters.all()[number];
    if (initial.find(state[number].path) != nullptr) continue;
    if (!is_adapter(parameter.name)) fresh.push_back(parameter.name);
    parameter.initialize(*replica.stream, key.with(number), state[number]);
  }
  std::erase_if(state,
                [&](const StateTensor& tensor) { return initial.find(tensor.path) == nullptr; });
  job.while_busy([&] { restore(job, initial, state, *replica.stream); });
  parameters.refresh_working_copy(*replica.stream);
  return fmt::format("the weights start from {}{}.", initial.name,
                     fresh.empty() ? "" : ", except for " + printable(join(fresh, ", ")));
}

io::NamedArray first_values_of(const Parameter& parameter, const io::Checkpoint& source, Key key) {
  const std::string path = "model/" + parameter.name;
  if (const io::NamedArray* stored = source.find(path)) return *stored;
  return {
      .path = path, .shape = parameter.shape, .source = [&parameter, key](Index first, Floats out) {
        parameter.draw(key, first, out);
      }};
}

io::Checkpoint originals_of_frozen(const Parameters& parameters, const io::Checkpoint& source,
                                   Key key) {
  io::Checkpoint frozen;
  for (Index number = 0; number < std::ssize(parameters.all()); ++number) {
    const Parameter* parameter = parameters.all()[number];
    if (!parameter->is_frozen) continue;
    frozen.arrays.push_back(first_values_of(*parameter, source, key.with(number)));
  }
  return frozen;
}

}  // namespace lockstep
