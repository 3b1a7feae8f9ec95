#include "src/train/initial_model.h"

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

void select_initial_weights(io::Checkpoint& initial, bool replace_last, const Model& model) {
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
  if (!left.empty())
    refuse("--init: {} has /{}, for which --model has no place.", initial.name,
           printable(left.front().path));
}

std::string load_initial_weights(const Job& job, const io::Checkpoint& initial, Key key,
                                 Replica& replica) {
  Parameters& parameters = replica.model.parameters();
  std::vector<std::string> fresh;
  for (size_t i = initial.arrays.size(); i < parameters.all().size(); ++i)
    fresh.push_back(parameters.all()[i]->name);
  if (!fresh.empty()) parameters.initialize(*replica.stream, key);
  StateDict state = parameters.state_dict();
  state.resize(initial.arrays.size());
  job.while_busy([&] { restore(job, initial, state, *replica.stream); });
  parameters.refresh_working_copy(*replica.stream);
  return fmt::format("the weights start from {}{}.", initial.name,
                     fresh.empty() ? "" : ", except for " + printable(join(fresh, ", ")));
}

io::Checkpoint originals_of_frozen(const Parameters& parameters, const io::Checkpoint& source,
                                   Key key) {
  io::Checkpoint frozen;
  for (Index number = 0; number < std::ssize(parameters.all()); ++number) {
    const Parameter* parameter = parameters.all()[number];
    if (!parameter->is_frozen) continue;
    const io::NamedArray drawn{
        .path = "model/" + parameter->name,
        .shape = parameter->shape,
        .source = [parameter, own = key.with(number)](Index first, Floats out) {
          parameter->draw(own, first, out);
        }};
    const io::NamedArray* stored = source.find(drawn.path);
    frozen.arrays.push_back(stored != nullptr ? *stored : drawn);
  }
  return frozen;
}

}  // namespace lockstep
