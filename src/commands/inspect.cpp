#include "src/checkpoint/open.h"
#include "src/checkpoint/run_folder.h"
#include "src/checkpoint/saved_json.h"
#include "src/checkpoint/saved_run.h"
#include "src/commands/command.h"
#include "src/model/layer_table.h"

namespace lockstep {
namespace {

// An imported or quantized model has no run.
std::optional<SavedRun> run_in(const io::Checkpoint& checkpoint) {
  return checkpoint.kind == "training" ? std::optional(SavedRun::read_from(checkpoint))
                                       : std::nullopt;
}

void print_json(const io::Checkpoint& checkpoint, const SavedModel& saved) {
  const std::optional<SavedRun> run = run_in(checkpoint);
  Json json{{"format_version", checkpoint.format_version},
            {"kind", checkpoint.kind},
            {"step", run ? run->state.step : 0},
            {"weights_digest", checkpoint.weights_digest()},
            {"model", saved.settings.at("model")},
            {"parameters", saved.model().parameters().count()}};
  for (const char* name : {"settings", "data", "columns", "position", "origin", "workers"}) {
    if (checkpoint.texts.contains(name)) json[name] = json_in(checkpoint, name);
  }
  json["parts"] = parts_listed_in(checkpoint);
  for (const io::NamedArray& array : checkpoint.arrays) json["arrays"][array.path] = array.shape;
  print_out("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_text(const io::Checkpoint& checkpoint, const SavedModel& saved) {
  print_out("{}: {} {} checkpoint of format {}; all checksums hold\n", checkpoint.name,
            checkpoint.kind == "int8" ? "an" : "a", checkpoint.kind, checkpoint.format_version);
  if (const std::optional<SavedRun> run = run_in(checkpoint)) {
    print_out("step {}, after {}\n", run->state.step,
              count_of(run->state.epochs_done, "whole epoch"));
    print_out("written by version {} on {} of {}\n", printable(run->origin.version),
              count_of(run->plan.ranks(), "rank"), printable(run->origin.device));
  }
  if (const FileNames parts = parts_listed_in(checkpoint); !parts.empty())
    print_out("parts beside it: {}\n", join(std::vector(parts.begin(), parts.end()), " "));
  print_out("weights_digest {}\n", checkpoint.weights_digest());
  print_out("{}\nsettings:\n", layer_table(saved.model(), saved.task.input));
  for (const auto& [flag, value] : saved.settings) {
    if (!value.empty() && flag != "model")
      print_out("  {} = {}\n", printable(flag), printable(value));
  }
}

}  // namespace

ExitStatus run_inspect(Job& job, CommandLine& flags) {
  io::Path path;
  bool json = false;
  flags.operand(cli::path(path, "CHECKPOINT"));
  flags.add("json", cli::on_off(json), "", "Print the description as JSON.");
  flags.parse(
      "lockstep inspect CHECKPOINT [--json]\n\nVerifies every checksum of a checkpoint, and "
      "describes it.",
      "  lockstep inspect runs/mlp/latest.h5 --json\n");

  run_on_leader(job, [&] {
    const io::Checkpoint checkpoint = open_checkpoint(path);
    for (const WorkerPart& part : worker_parts_of(checkpoint)) {
      if (exists(io::folder_of_parts(path) / part.file)) {
        io::read_part(io::folder_of_parts(path), part);
      } else {
        note(job, fmt::format("{} is not here. It may lie at the site of worker {}.", part.file,
                              part.worker));
      }
    }
    (json ? print_json : print_text)(checkpoint, SavedModel::read_from(checkpoint));
  });
  return ExitStatus::kDone;
}

}  // namespace lockstep
