#include "src/convert/keras/import.h"

#include "src/checkpoint/saved_model.h"
#include "src/convert/keras/weights.h"
#include "src/job/flag_value.h"
#include "src/job/shared_errors.h"
#include "src/model/layer_table.h"

namespace lockstep {
namespace {

// Keras's default differs from ours.
void use_keras_epsilon(std::vector<LayerSpec>& layers) {
  for (LayerSpec& layer : layers) {
    use_keras_epsilon(layer.body);
    const auto sets_it = [](const LayerSpec::Argument& argument) {
      return argument.name.empty() || argument.name == "eps";
    };
    if (layer.kind.ends_with("norm") && std::ranges::none_of(layer.arguments, sets_it))
      layer.arguments.push_back({"eps", "0.001"});
  }
}

// What the word outputs stands for.
Index last_units(const io::KerasFile& file) {
  const io::KerasFile::Layer* last = &file.layers.back();
  for (const io::KerasFile::Layer& layer : file.layers) {
    if (file.is_named_by_class && layer.name.starts_with("dense")) last = &layer;
  }
  return last->weights.front().shape.back();
}

Shape given_shape(const ImportSettings& settings) {
  Shape shape;
  try {
    for (const std::string& extent :
         split(settings.shape, settings.shape.find(',') == std::string::npos ? 'x' : ',')) {
      if (!settings.shape.empty()) shape.push_back(cli::parse_whole(extent, 1));
    }
  } catch (const Error& error) {
    refuse("--input-shape: {}", error.what());
  }
  return shape;
}

KerasModel as_told(const io::KerasFile& file, const ImportSettings& settings) {
  if (settings.layers.empty())
    refuse("{} holds weights alone. Import its .json description, or give its layers as --model.",
           file.name);
  std::vector<LayerSpec> layers = parse_model(settings.layers);
  use_keras_epsilon(layers);
  KerasModel keras{to_spec(layers), given_shape(settings)};
  const auto first = file.is_named_by_class
                         ? std::ranges::find(file.layers, "dense", &io::KerasFile::Layer::name)
                         : file.layers.begin();
  const LayerSpec* opening = &layers.front();
  while (opening->kind == "repeat" && !opening->body.empty()) opening = &opening->body.front();
  if (keras.input.empty() && opening->kind == "dense" && first != file.layers.end() &&
      !first->weights.front().shape.empty())
    keras.input = {first->weights.front().shape.front()};
  if (keras.input.empty())
    refuse("{} does not say the shape of a sample. Give --input-shape.", file.name);
  return keras;
}

KerasModel as_described(const io::KerasFile& file, const ImportSettings& settings) {
  if (!settings.layers.empty()) refuse("{} describes its own model. Leave --model out.", file.name);
  const Shape shape = given_shape(settings);
  KerasModel keras;
  try {
    keras = translate_keras(file.config, shape);
  } catch (const Error& error) {
    refuse("{}: {}", file.name, error.what());
  }
  if (settings.loss_is_given && keras.loss && keras.loss != settings.loss)
    refuse("the last activation of {} needs --loss {}.", file.name, name_in(kLosses, *keras.loss));
  if (!settings.loss_is_given && !keras.loss) keras.loss = LossKind::kSquared;
  return keras;
}

// The layers that are marked as not trainable, unless all are.
std::string untrainable_layers(const Model& model, const KerasModel& keras) {
  std::vector<std::string> names;
  auto described = keras.weighted.begin();
  for (const Node& node : model.nodes()) {
    if (described != keras.weighted.end() && !node.layer->parameters().empty() &&
        !described++->is_trainable)
      names.push_back(node.name);
  }
  return names.size() < keras.weighted.size() ? join(names, ",") : "";
}

}  // namespace

void import_keras(const Job& job, const io::Path& path, const ImportSettings& settings,
                  const io::Path& out) {
  io::KerasFile file = io::read_keras_file(path, settings.weights);
  const KerasModel keras =
      file.config.empty() ? as_told(file, settings) : as_described(file, settings);
  SavedModel saved{.task = {keras.loss.value_or(settings.loss), keras.input, last_units(file)}};
  const Model model = saved.task.build_model(keras.layers);
  saved.task.outputs = size_of(model.output_shape());
  if (is_tree(saved.task.loss) ||
      (saved.task.loss == LossKind::kSoftmax &&
       (saved.task.outputs == 1 || saved.task.outputs != model.output_shape().back())))
    refuse("--loss {} does not fit outputs of shape {}. Give --loss mse or logistic.",
           name_in(kLosses, saved.task.loss), format_shape(model.output_shape()));
  saved.settings = {{"model", model.canonical_spec()},
                    {"loss", std::string(name_in(kLosses, saved.task.loss))},
                    {"precision", "fp32"}};
  saved.task.byte_scale = settings.divides_bytes ? ByteScale::kDivided : ByteScale::kUndivided;
  if (const std::string names = untrainable_layers(model, keras); !names.empty())
    saved.settings["untrainable"] = names;
  io::Checkpoint checkpoint{.kind = "weights",
                            .arrays = match_keras_weights(std::move(file), model, keras.weighted)};
  saved.write_to(checkpoint);
  io::write_checkpoint(out, checkpoint);
  say(job, layer_table(model, keras.input));
  for (const std::string& text : keras.notes) note(job, text);
  print_out("wrote {}, with the loss {}\n", out.string(), saved.settings.at("loss"));
}

}  // namespace lockstep
