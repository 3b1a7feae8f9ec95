#include "src/convert/keras/import.h"
#include "io/output_guard.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/saved_json.h"
#include "src/commands/command.h"
#include "src/convert/huggingface/import.h"

namespace lockstep {
namespace {

// `export` writes the same kind of file, and one that was trained here has the seed of its run.
bool was_imported(const io::Path& path) {
  return io::checkpoint_kind(path) == "weights" &&
         !json_in(open_checkpoint(path, io::ReadMode::kIndex), "settings").contains("seed");
}

}  // namespace

ExitStatus run_import(Job& job, CommandLine& flags) {
  io::Path path;
  io::Path out;
  io::Path base;
  ImportSettings settings;
  flags.operand(cli::file_or_model_folder(path));
  flags.add("out", cli::path(out), "", "The checkpoint to write.");
  flags.add("base", cli::file_or_model_folder(base), "",
            "For the folder of a PEFT adapter: that of its model.");
  flags.add(
      "weights", cli::path(settings.weights), "",
      "For a .json description from Keras. Default: the .weights.h5 or .h5 file of its name.");
  flags.add("model", cli::text(settings.layers, "LAYERS"), "",
            "For a file of weights alone: its layers, without a final softmax or sigmoid.");
  flags.add("input-shape", cli::text(settings.shape, "AxBxC"), "",
            "The shape of a sample, where the file does not give it.");
  flags.add("loss", cli::choice(settings.loss, kLosses), "softmax",
            "softmax and logistic make predictions probabilities. A file that describes its "
            "model decides by its last activation, and with none takes mse.");
  flags.add(
      "divide-bytes", cli::on_off(settings.divides_bytes), "",
      "For a Keras model whose script divided pixels by 255 before the model got them: do so too.");
  flags.parse(
      "lockstep import FILE_OR_FOLDER --out CHECKPOINT [FLAGS]\n\nTurns a model into a checkpoint: "
      "the Hugging Face folder of a GPT-2, Llama, Mistral, Qwen2,\nQwen3, SmolLM3, Gemma 3 or "
      "ResNet, or a "
      ".keras, .h5, .weights.h5 or .json file of Keras 2 or 3.",
      "  lockstep import SmolLM2-135M-Instruct/ --out base.h5\n"
      "  lockstep import resnet18.a1_in1k/ --out resnet.h5\n"
      "  lockstep import model.keras --out model.h5\n"
      "  lockstep import mlp.weights.h5 --model \"dense(64) relu dense(10)\" --out mlp.h5\n");

  settings.loss_is_given = flags.given("loss");
  run_on_leader(job, [&] {
    io::check_output("--out", out, {"an imported checkpoint", was_imported},
                     {path, settings.weights});
    if (!is_directory(path) && !base.empty()) refuse("--base is for the folder of an adapter.");
    if (!is_directory(path)) return import_keras(job, path, settings, out);
    for (const char* name : {"weights", "model", "input-shape", "loss", "divide-bytes"}) {
      if (flags.given(name))
        refuse("--{} is for Keras files. A folder describes its own model.", name);
    }
    huggingface::import_folder(job, path, base, out);
  });
  return ExitStatus::kDone;
}

}  // namespace lockstep
