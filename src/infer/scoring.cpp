#include "src/infer/scoring.h"

#include "src/checkpoint/restore.h"
#include "src/infer/evaluation.h"
#include "src/infer/int8/weights.h"
#include "src/infer/library_plans.h"
#include "src/job/together.h"

namespace lockstep {

void add_scoring_flags(cli::Flags& flags, ScoringSettings& settings) {
  flags.operand(cli::path(settings.checkpoint, "CHECKPOINT"));
  flags.add("data", cli::samples(settings.files.inputs), "",
            "Samples, in any format that train reads.");
  flags.add("text-field", cli::text(settings.text_field, "NAME"), "",
            "The field of JSON Lines that holds the text. Default: that of training.");
  add_table_flags(flags, settings.tables, false);
  add_hardware_flags(flags, settings.hardware);
}

Scoring::Scoring(Job& job, const cli::Flags& flags, ScoringSettings settings, bool needs_labels) {
  if (!flags.given("data")) throw SharedError(ExitStatus::kBadInput, "--data is needed.");
  Hardware hardware = open_hardware(job, settings.hardware);
  device = std::move(hardware.device);
  checkpoint = read_shared_model(job, settings.checkpoint);
  std::vector<std::string> notes;
  together(job, [&] {
    saved = SavedModel::read_from(checkpoint);
    if (!flags.given("missing") && saved.settings["missing"] == "fill")
      settings.tables.missing = Missing::kFill;
    if (!flags.given("text-field"))
      settings.text_field =
          saved.settings.contains("text-field") ? saved.settings["text-field"] : "text";
    if (!saved.task.schema) {  // Such a model takes all other columns as its features.
      for (const std::string& column : settings.kept_columns) {
        if (std::ranges::count(settings.tables.ignored, column) == 0)
          settings.tables.ignored.push_back(column);
      }
    }
    if (settings.context > 0) {
      if (!saved.task.every_position)
        refuse("--context is for a model that predicts at every position.");
      saved.task.set_context(settings.context);
    }
    data = read_new_data(settings.files, settings.tables, settings.text_field, saved.task,
                         needs_labels, hardware.threads);
    Model model = saved.model();
    notes = saved.task.check_causality(model, true);
    const Index block = std::min(saved.evaluation_block, data->size());
    check_replica_fits(job, *device, model, saved.task, block, 1);
    replica = std::make_unique<Replica>(*device, std::move(model), saved.task, Capacity{block});
    replica->loader.threads = hardware.threads;
    load_weights(checkpoint, *replica);
  });
  check_same(job, {{"the size of --data", std::to_string(data->size())}});
  for (const std::string& finding : data->findings) say(job, finding);
  const PlanChoice choice =
      choose_plans(job, *replica, evaluation_passes(saved.task, *data, saved.evaluation_block));
  notes.insert(notes.end(), choice.notes.begin(), choice.notes.end());
  for (const std::string& text : notes) note(job, text);
}

ConstTensor Scoring::forward(const Selection& selection, const Pass::Watcher& watch_input) const {
  const Batch batch = replica->loader.fetch(selection);
  return replica->model.forward({.stream = *replica->stream,
                                 .samples = batch.samples,
                                 .tokens = batch.tokens,
                                 .watch_input = watch_input},
                                batch.inputs);
}

void load_weights(const io::Checkpoint& checkpoint, Replica& replica) {
  Parameters& parameters = replica.model.parameters();
  restore(ProcessGroup(), checkpoint, parameters.state_dict(), *replica.stream);
  parameters.refresh_working_copy(*replica.stream);
  for (Node& node : replica.model.nodes()) {
    if (const std::optional<Int8Weights> weights = int8_weights_in(checkpoint, node))
      use_int8(node, *weights, replica.device, *replica.stream);
  }
}

void Scoring::check_unchanged(const Job& job) const {
  together(job, [&] {
    for (const io::Array* array : data->arrays()) array->check_unchanged();
  });
}

}  // namespace lockstep
