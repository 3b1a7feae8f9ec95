#include <nlohmann/json.hpp>

#include "src/commands/command.h"
#include "src/infer/evaluation.h"
#include "src/infer/scoring.h"

namespace lockstep {

ExitStatus run_eval(Job& job, CommandLine& flags) {
  ScoringSettings settings;
  bool json = false;
  flags.add("labels", cli::path(settings.files.labels), "", "The classes or targets of an array.");
  flags.add("json", cli::on_off(json), "", "Print the scores as JSON.");
  flags.add("context", cli::whole(settings.context, 1, Index{1} << 20), "",
            "For a language model: the tokens in a sample. Default: that of training.");
  flags.add("documents", cli::one_of(settings.documents, {"apart", "joined"}), "",
            "As for train. Default: that of training.");
  flags.add("loss-on", cli::one_of(settings.loss_on, {"answers", "all"}), "",
            "As for train. Default: that of training.");
  add_scoring_flags(flags, settings);
  flags.parse(
      "lockstep eval CHECKPOINT --data FILE [--labels FILE] [FLAGS]\n\n"
      "Scores a checkpoint. The number of ranks changes no bit of the result.",
      "  lockstep eval runs/mlp/best.h5 --data test-images.gz --labels test-labels.gz "
      "--json\n");

  const Scoring scoring(job, flags, settings, true);
  const Scores scores =
      evaluate(job, *scoring.replica, *scoring.data, scoring.saved.evaluation_block);
  scoring.check_unchanged(job);
  if (scores.by_class && !json) say(job, fmt::format("\n{}\n", scores.by_class->tables()));
  if (job.is_leader()) {
    print_out("{}\n", json ? scores.to_detailed_json().dump()
                           : fmt::format("{}  on {}", scores.describe(),
                                         count_of(scores.samples, "sample")));
  }
  return ExitStatus::kDone;
}

}  // namespace lockstep
