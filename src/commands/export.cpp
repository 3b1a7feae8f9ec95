#include "src/convert/export.h"
#include "io/output_guard.h"
#include "io/safetensors.h"
#include "src/checkpoint/adapters.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/restore.h"
#include "src/commands/command.h"
#include "src/convert/huggingface/export.h"
#include "src/convert/huggingface/peft.h"
#include "src/convert/huggingface/weight_files.h"
#include "src/convert/onnx/export.h"
#include "src/infer/int8/weights.h"

namespace lockstep {
namespace {

enum class ExportFormat { kHuggingFace, kPeft, kOnnx, kSafetensors, kCheckpoint };

constexpr std::array<Named<ExportFormat>, 5> kExportFormats{
    {{"huggingface", ExportFormat::kHuggingFace},
     {"peft", ExportFormat::kPeft},
     {"onnx", ExportFormat::kOnnx},
     {"safetensors", ExportFormat::kSafetensors},
     {"checkpoint", ExportFormat::kCheckpoint}}};
constexpr std::array<Named<std::string_view>, 4> kExportTypes{
    {{"auto", ""}, {"fp32", "F32"}, {"bf16", "BF16"}, {"fp16", "F16"}}};

io::Checkpoint open_weights(const io::Path& path) {
  io::Checkpoint checkpoint = open_checkpoint(path, io::ReadMode::kModel);
  if (checkpoint.kind == "int8") dequantize(checkpoint);
  check_holds(checkpoint, SavedModel::read_from(checkpoint).model().parameters().state_dict());
  return checkpoint;
}

io::Checkpoint open_merged(const io::Path& path) {
  io::Checkpoint checkpoint = open_weights(path);
  merge_adapters(checkpoint);
  return checkpoint;
}

}  // namespace

ExitStatus run_export(Job& job, CommandLine& flags) {
  io::Path path;
  io::Path out;
  ExportFormat format = ExportFormat::kHuggingFace;
  std::string_view type;
  std::string base;
  flags.operand(cli::path(path, "CHECKPOINT"));
  flags.add("format", cli::choice(format, kExportFormats), "huggingface",
            "A folder for from_pretrained, with the tokenizer; a folder with only the adapter; a "
            "graph that does all that predict does; one file with any model's weights; or a "
            "checkpoint of the model alone, which needs no parts beside it. All but the second and "
            "the last merge an adapter.");
  flags.add("base", cli::text(base, "NAME"), "",
            "For peft: the name on the Hub or the folder by which AutoPeftModel finds the "
            "adapter's model.");
  flags.add("out", cli::path(out, "PATH"), "", "The folder or file to write.");
  flags.add("dtype", cli::choice(type, kExportTypes), "auto",
            "auto loses nothing: trained weights stay fp32, and in a folder, imported ones keep "
            "their type.");
  flags.parse(
      "lockstep export CHECKPOINT --out PATH [FLAGS]\n\nWrites a model for other programs. A "
      "folder can hold any language model that import takes.",
      "  lockstep export runs/tuned/best.h5 --format peft --out adapter/\n"
      "  lockstep export runs/tuned/best.h5 --format huggingface --out tuned/\n"
      "  lockstep export runs/cnn/best.h5 --format onnx --out cnn.onnx\n"
      "  lockstep export runs/mlp/best.h5 --format safetensors --out mlp.safetensors\n");

  run_on_leader(job, [&] {
    if (!base.empty() && format != ExportFormat::kPeft) refuse("--base is for --format peft.");
    if (format == ExportFormat::kHuggingFace) {
      if (out.extension() == ".safetensors" || out.extension() == ".onnx")
        refuse("--format huggingface writes a folder. For one file, give --format {}.",
               out.extension().string().substr(1));
      huggingface::check_export_folder(out, huggingface::kWeightsName);
      for (const std::string& text : huggingface::export_folder(open_merged(path), type, out))
        note(job, text);
    } else if (format == ExportFormat::kPeft) {
      huggingface::check_export_folder(out, huggingface::kAdapterWeightsName);
      huggingface::export_peft(open_weights(path), type, base, out);
      note(
          job,
          base.empty()
              ? "load it with PeftModel.from_pretrained. AutoPeftModel needs an export with --base."
              : "--base must hold the weights that the adapter's run started from.");
    } else if (format == ExportFormat::kOnnx) {
      if (!type.empty() && type != "F32")
        refuse("--format onnx computes in fp32. Leave --dtype out.");
      if (io::checkpoint_kind(path) == "int8")
        refuse("{} is quantized. Export the checkpoint that it was made from.", path.string());
      io::check_output("--out", out, io::OutputKind::starting_with("an ONNX export", kOnnxStart),
                       {path});
      export_onnx(open_merged(path), out);
    } else if (format == ExportFormat::kCheckpoint) {
      if (!type.empty())
        refuse("--dtype is not for --format checkpoint, which keeps each array's type.");
      io::check_output("--out", out, io::OutputKind::checkpoint("a model", "weights"), {path});
      export_checkpoint(open_weights(path), out);
    } else {
      io::check_output("--out", out, {"a safetensors file", io::is_our_safetensors}, {path});
      export_safetensors(open_merged(path), type, out);
    }
    print_out("wrote {}\n", out.string());
  });
  return ExitStatus::kDone;
}

}  // namespace lockstep
