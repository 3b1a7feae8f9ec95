#include "src/infer/scoring.h"

#include "src/checkpoint/restore.h"
#include "src/infer/evaluation.h"
#include "src/infer/footprint.h"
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
  checkpoint = open_shared_model(job, settings.checkpoint);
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
    const Model checked = saved.model();
    notes = saved.task.check_causality(checked, true);
    check_holds(checkpoint, checked.parameters().state_dict());
    for (const Node& node : checked.nodes()) int8_weights_in(checkpoint, node);  // It may refuse.
  });
  check_same(job, {{"the size of --data", std::to_string(data->size())}});
  for (const std::string& finding : data->findings) say(job, finding);
  make_replica(job, notes);
  replica->loader.threads = hardware.threads;
  load_weights(job, checkpoint, *replica);
  for (const std::string& text : notes) note(job, text);
}

Model Scoring::model() const {
  Model frozen = saved.frozen_model(checkpoint);
  frozen.add_loss(saved.task.loss_settings());
  return frozen;
}

void Scoring::make_replica(const Job& job, std::vector<std::string>& notes) {
  const Capacity capacity{std::min(saved.evaluation_block, data->size())};
  std::optional<Rehearsal> rehearsal;
  together(job, [&] {
    rehearsal.emplace(*device, model(), saved.task, capacity,
                      evaluation_passes(saved.task, *data, saved.evaluation_block));
  });
  const MemoryBudget budget(job, *device);
  by_leader(job, [&] {
    if (budget.holds(rehearsal->footprint)) return;
    refuse("{}{}", budget.shortfall(rehearsal->footprint, count_of(capacity.samples, "sample")),
           saved.task.every_position ? " A shorter --context needs less." : "");
  });
  std::ranges::move(choose_plans(job, *device, rehearsal->meta.library_ops()).notes,
                    std::back_inserter(notes));
  together(job,
           [&] { replica = std::make_unique<Replica>(*device, model(), saved.task, capacity); });
}

ConstTensor Scoring::forward(const Selection& selection, const Pass::Watcher& watch_input) const {
  const Batch batch = replica->loader.fetch(selection);
  Pass pass{.stream = *replica->stream, .watch_input = watch_input};
  pass.take(batch);
  return replica->model.forward(pass, batch.inputs);
}

void load_weights(const ProcessGroup& group, const io::Checkpoint& checkpoint, Replica& replica) {
  Parameters& parameters = replica.model.parameters();
  restore(group, checkpoint, parameters.state_dict(), *replica.stream);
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
