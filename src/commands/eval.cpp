#include <nlohmann/json.hpp>

#include "src/commands/command.h"
#include "src/evaluation.h"
#include "src/share_checkpoint.h"
#include "src/together.h"
#include "src/training/saved_run.h"
#include "src/training/train_data.h"

namespace lockstep {
namespace {

class EvalCommand : public Command {
 public:
  void add_flags(cli::Flags& flags) override {
    flags.operand(cli::path(checkpoint_, "CHECKPOINT"));
    flags.add("data", cli::path(files_.inputs), "", "Samples, or for a language model a text.");
    flags.add("labels", cli::path(files_.labels), "", "Their classes or targets.");
    flags.add("json", cli::on_off(json_), "", "Print the scores as JSON.");
    add_hardware_flags(flags, hardware_);
  }

  std::string_view usage() const override {
    return "lockstep eval CHECKPOINT --data FILE [--labels FILE] [FLAGS]\n\n"
           "Scores a checkpoint. The number of ranks changes no bit of the result.";
  }

  std::string_view examples() const override {
    return "  lockstep eval runs/mlp/best.h5 --data test-images.gz --labels test-labels.gz "
           "--json\n";
  }

  ExitStatus run(World& world, const cli::Flags& flags) override {
    if (!flags.given("data")) throw SharedError(ExitStatus::kBadInput, "--data is needed.");
    const std::unique_ptr<Device> device = open_hardware(world, hardware_).device;
    io::Checkpoint checkpoint;
    by_leader(world, [&] { checkpoint = io::read_checkpoint(checkpoint_); });
    share_checkpoint(world, checkpoint);

    SavedRun saved;
    std::unique_ptr<Dataset> data;
    std::unique_ptr<Replica> replica;
    together(world, [&] {
      saved = SavedRun::read_from(checkpoint);
      if (flags.given("labels") == (saved.task.vocabulary != nullptr))
        refuse("--labels is {}.", saved.task.vocabulary ? "not for a language model" : "needed");
      data = read_scored_data(files_, saved.task);
      Model model = saved.model();
      const Index block = std::min(saved.evaluation_block, data->size());
      check_replica_fits(world, *device, model, saved.task, block, 1);
      replica = std::make_unique<Replica>(*device, std::move(model), saved.task, Capacity{block});
      const Parameters& parameters = replica->model.parameters();
      parameters.load(*replica->stream, checkpoint, "model", parameters.values());
    });
    const Scores scores = evaluate(world, *replica, *data, saved.evaluation_block);
    if (world.is_leader()) {
      fmt::print("{}\n", json_ ? scores.to_json().dump()
                               : fmt::format("{}  on {}", scores.describe(),
                                             count_of(scores.samples, "sample")));
    }
    return ExitStatus::kDone;
  }

 private:
  io::Path checkpoint_;
  DataFiles files_;
  bool json_ = false;
  HardwareSettings hardware_;
};

}  // namespace

std::unique_ptr<Command> make_eval_command() { return std::make_unique<EvalCommand>(); }

}  // namespace lockstep
