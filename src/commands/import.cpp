#include "src/commands/command.h"
#include "src/convert/keras/weights.h"
#include "src/infer/scoring.h"
#include "src/job/together.h"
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

class ImportCommand : public Command {
 public:
  void add_flags(cli::Flags& flags) override {
    flags.operand(cli::path(path_, "FILE"));
    flags.add("out", cli::path(out_), "", "The checkpoint to write.");
    flags.add("model", cli::text(layers_, "LAYERS"), "",
              "For a file of weights alone: its layers, without a final softmax or sigmoid.");
    flags.add("input-shape", cli::text(shape_, "AxBxC"), "",
              "The shape of a sample, where the file does not give it.");
    flags.add("loss", cli::choice(loss_, kLosses), "softmax",
              "softmax and logistic make predictions probabilities. A file that describes its "
              "model decides by its last activation, and with none takes mse.");
  }

  std::string_view usage() const override {
    return "lockstep import FILE --out CHECKPOINT [FLAGS]\n\nTurns a .keras, .h5 or .weights.h5 "
           "file of Keras 2 or 3 into a checkpoint.";
  }

  std::string_view examples() const override {
    return "  lockstep import model.keras --out model.h5\n"
           "  lockstep import mlp.weights.h5 --model \"dense(64) relu dense(10)\" --out mlp.h5\n";
  }

  ExitStatus run(Job& job, const cli::Flags& flags) override {
    by_leader(job, [&] {
      check_output_path(out_, {path_});
      io::KerasFile file = io::read_keras_file(path_);
      const KerasModel keras = file.config.empty() ? as_told(file) : as_described(file, flags);
      SavedModel saved{.task = {keras.loss.value_or(loss_), keras.input, last_units(file)}};
      const Model model = saved.task.build_model(keras.layers);
      saved.task.outputs = size_of(model.output_shape());
      if (is_tree(saved.task.loss) ||
          (saved.task.loss == LossKind::kSoftmax &&
           (saved.task.outputs == 1 || saved.task.outputs != model.output_shape().back())))
        refuse("--loss {} does not fit outputs of shape {}. Give --loss mse or logistic.",
               name_in(kLosses, saved.task.loss), format_shape(model.output_shape()));
      saved.settings = {{"model", model.spelled_out()},
                        {"loss", std::string(name_in(kLosses, saved.task.loss))},
                        {"precision", "fp32"}};
      io::Checkpoint checkpoint{
          .kind = "weights", .arrays = match_keras_weights(std::move(file), model, keras.weighted)};
      saved.write_to(checkpoint);
      io::write_checkpoint(out_, checkpoint);
      say(job, layer_table(model, keras.input));
      for (const std::string& text : keras.notes) note(job, text);
      fmt::print("wrote {}, with the loss {}\n", out_.string(), saved.settings.at("loss"));
    });
    return ExitStatus::kDone;
  }

 private:
  Shape given_shape() const {
    Shape shape;
    try {
      for (const std::string& extent :
           split(shape_, shape_.find(',') == std::string::npos ? 'x' : ',')) {
        if (!shape_.empty()) shape.push_back(cli::parse_whole(extent, 1));
      }
    } catch (const Error& error) {
      refuse("--input-shape: {}", error.what());
    }
    return shape;
  }

  KerasModel as_told(const io::KerasFile& file) const {
    if (layers_.empty()) refuse("{} holds weights alone. Give its layers as --model.", file.name);
    std::vector<LayerSpec> layers = parse_model(layers_);
    use_keras_epsilon(layers);
    KerasModel keras{spell(layers), given_shape()};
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

  KerasModel as_described(const io::KerasFile& file, const cli::Flags& flags) const {
    if (!layers_.empty()) refuse("{} describes its own model. Leave --model out.", file.name);
    const Shape shape = given_shape();
    KerasModel keras;
    try {
      keras = translate_keras(file.config, shape);
    } catch (const Error& error) {
      refuse("{}: {}", file.name, error.what());
    }
    if (flags.given("loss") && keras.loss && keras.loss != loss_)
      refuse("the last activation of {} needs --loss {}.", file.name,
             name_in(kLosses, *keras.loss));
    if (!flags.given("loss") && !keras.loss) keras.loss = LossKind::kSquared;
    return keras;
  }

  io::Path path_;
  io::Path out_;
  std::string layers_;
  std::string shape_;
  LossKind loss_ = LossKind::kSoftmax;
};

}  // namespace

std::unique_ptr<Command> make_import_command() { return std::make_unique<ImportCommand>(); }

}  // namespace lockstep
