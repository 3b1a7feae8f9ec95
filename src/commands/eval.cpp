#include <nlohmann/json.hpp>

#include "src/commands/command.h"
#include "src/infer/evaluation.h"
#include "src/infer/scoring.h"
#include "src/job/together.h"

namespace lockstep {
namespace {

class EvalCommand : public Command {
 public:
  void add_flags(cli::Flags& flags) override {
    flags.add("labels", cli::path(settings_.files.labels), "",
              "The classes or targets of an array.");
    flags.add("json", cli::on_off(json_), "", "Print the scores as JSON.");
    add_scoring_flags(flags, settings_);
  }

  std::string_view usage() const override {
    return "lockstep eval CHECKPOINT --data FILE [--labels FILE] [FLAGS]\n\n"
           "Scores a checkpoint. The number of ranks changes no bit of the result.";
  }

  std::string_view examples() const override {
    return "  lockstep eval runs/mlp/best.h5 --data test-images.gz --labels test-labels.gz "
           "--json\n";
  }

  ExitStatus run(Job& job, const cli::Flags& flags) override {
    const Scoring scoring(job, flags, settings_, true);
    const Scores scores =
        evaluate(job, *scoring.replica, *scoring.data, scoring.saved.evaluation_block);
    if (job.is_leader()) {
      fmt::print("{}\n", json_ ? scores.to_json().dump()
                               : fmt::format("{}  on {}", scores.describe(),
                                             count_of(scores.samples, "sample")));
    }
    return ExitStatus::kDone;
  }

 private:
  ScoringSettings settings_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_eval_command() { return std::make_unique<EvalCommand>(); }

}  // namespace lockstep
