#include <nlohmann/json.hpp>

#include "src/commands/command.h"
#include "src/output/layer_table.h"
#include "src/together.h"
#include "src/training/saved_run.h"

namespace lockstep {
namespace {

void print_json(const io::Checkpoint& checkpoint, const SavedRun& saved) {
  using Json = nlohmann::ordered_json;
  Json json{{"format_version", checkpoint.format_version},
            {"kind", checkpoint.kind},
            {"step", saved.position.step},
            {"weights_digest", checkpoint.weights_digest()},
            {"model", saved.settings.at("model")},
            {"parameters", saved.model().parameters().count()}};
  for (const char* name : {"settings", "data", "position", "origin"})
    json[name] = Json::parse(checkpoint.texts.at(name));
  for (const io::NamedArray& array : checkpoint.arrays) json["arrays"][array.path] = array.shape;
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_text(const io::Checkpoint& checkpoint, const SavedRun& saved) {
  fmt::print("{}: a {} checkpoint of format {}; all checksums hold\n", checkpoint.name,
             checkpoint.kind, checkpoint.format_version);
  fmt::print("step {}, after {}\nweights_digest {}\n", saved.position.step,
             count_of(saved.position.epochs_done, "whole epoch"), checkpoint.weights_digest());
  fmt::print("written by version {} on {} of {}\n", printable(saved.origin.version),
             count_of(saved.plan.ranks(), "rank"), printable(saved.origin.device));
  fmt::print("{}\nsettings:\n", layer_table(saved.model(), saved.task.input));
  for (const auto& [flag, value] : saved.settings) {
    if (!value.empty() && flag != "model")
      fmt::print("  {} = {}\n", printable(flag), printable(value));
  }
}

class InspectCommand : public Command {
 public:
  void add_flags(cli::Flags& flags) override {
    flags.operand(cli::path(path_, "CHECKPOINT"));
    flags.add("json", cli::on_off(json_), "", "Print the description as JSON.");
  }

  std::string_view usage() const override {
    return "lockstep inspect CHECKPOINT [--json]\n\nVerifies every checksum of a checkpoint, and "
           "describes it.";
  }

  std::string_view examples() const override {
    return "  lockstep inspect runs/mlp/latest.h5 --json\n";
  }

  ExitStatus run(World& world, const cli::Flags& /*flags*/) override {
    by_leader(world, [&] {
      const io::Checkpoint checkpoint = io::read_checkpoint(path_);
      (json_ ? print_json : print_text)(checkpoint, SavedRun::read_from(checkpoint));
    });
    return ExitStatus::kDone;
  }

 private:
  io::Path path_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_inspect_command() { return std::make_unique<InspectCommand>(); }

}  // namespace lockstep
