#include "src/infer/scoring.h"

#include "io/text_file.h"
#include "src/checkpoint/restore.h"
#include "src/data/picture_check.h"
#include "src/infer/evaluation.h"
#include "src/infer/footprint.h"
#include "src/infer/int8/weights.h"
#include "src/infer/library_plans.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

void check_fits(const MemoryBudget& budget, const Footprint& footprint, const InferenceUse& use) {
  if (budget.holds(footprint)) return;
  const bool helps = budget.holds({.weights = footprint.weights, .program = footprint.program});
  refuse("{}", trim(budget.shortfall(footprint, count_of(use.capacity.samples, "sample")) + " " +
                    (helps ? use.advice : "")));
}

void load_weights(const Job& job, const io::Checkpoint& checkpoint, Replica& replica) {
  Parameters& parameters = replica.model.parameters();
  restore(job, checkpoint, parameters.state_dict(), *replica.stream);
  parameters.refresh_working_copy(*replica.stream);
  for (const Node& node : replica.model.nodes()) {
    if (!is_int8(node)) continue;
    Int8Weights weights;
    run_on_leader(job, [&] { weights = int8_weights_in(checkpoint, node); });
    job.broadcast(weights.codes);
    job.broadcast(weights.scales);
    job.broadcast(weights.input);
    load_int8(node, weights, *replica.stream);
  }
}

}  // namespace

void add_scoring_flags(cli::Flags& flags, ScoringSettings& settings) {
  flags.operand(cli::path(settings.checkpoint, "CHECKPOINT"));
  flags.add("data", cli::samples(settings.files.inputs), "",
            "Samples, in any format that train reads.");
  flags.add("text-field", cli::once(cli::text(settings.reading.text.field, "NAME")), "",
            "The field of JSON Lines that holds the text. Default: that of training.");
  flags.add("transparency", cli::choice(settings.transparency, kTransparencies), "",
            "For a model without an alpha channel: the ground to put pictures on. Default: that of "
            "training.");
  add_table_flags(flags, settings.reading.tables, false);
  add_hardware_flags(flags, settings.hardware);
}

Scoring::Scoring(Job& job, const cli::Flags& flags, ScoringSettings& settings, bool needs_labels) {
  if (!flags.given("data")) throw SharedError(ExitStatus::kBadInput, "--data is needed.");
  Hardware hardware = open_hardware(job, settings.hardware);
  device = std::move(hardware.device);
  checkpoint = open_shared_model(job, settings.checkpoint);
  check_pictures(job, settings.files, needs_labels, hardware.threads);
  ReadSettings& reading = settings.reading;
  reading.threads = hardware.threads;
  reading.flags = flags.stated();
  std::vector<std::string> notes;
  bool fits_context = false;
  run_and_share_errors(job, [&] {
    saved = SavedModel::read_from(checkpoint);
    if (settings.computes_in_fp32) saved.settings["precision"] = "fp32";
    if (!flags.given("missing") && saved.settings["missing"] == "fill")
      reading.tables.missing = Missing::kFill;
    if (!flags.given("text-field") && saved.settings.contains("text-field"))
      reading.text.field = saved.settings["text-field"];
    if (!flags.given("encoding") && !saved.setting("encoding").empty() &&
        !io::starts_as_utf8(settings.files.inputs))
      reading.tables.encoding = saved.setting("encoding");
    reading.text.encoding = reading.tables.encoding;
    if (flags.given("transparency")) saved.task.transparency = settings.transparency;
    if (!saved.task.schema) {  // Such a model takes all other columns as its features.
      for (const std::string& column : settings.kept_columns) {
        if (std::ranges::count(reading.tables.ignored, column) == 0)
          reading.tables.ignored.push_back(column);
      }
    }
    if (settings.context > 0) {
      if (!saved.task.every_position)
        refuse("--context is for a model that predicts at every position.");
      saved.task.set_context(settings.context);
    }
  });
  if (saved.task.vocabulary) {
    const auto or_saved = [&](const std::string& given, const char* flag) {
      return given.empty() ? saved.setting(flag) : given;
    };
    const bool was_trained = saved.settings.contains("seed");
    const std::string loss_on = or_saved(settings.loss_on, "loss-on");
    reading.keeps_documents_apart = or_saved(settings.documents, "documents") == "apart";
    reading.pads = !device->is_host();
    settings.files.examples =
        read_examples(job, settings.files.inputs, saved.task.vocabulary->tokenizer().get(),
                      {reading.text, flags.given("text-field"), was_trained && loss_on.empty(),
                       loss_on == "all"});
    const bool has_examples =
        settings.files.examples && !settings.files.examples->is_counted.empty();
    fits_context = saved.task.pretrained && settings.context == 0 && (has_examples || !was_trained);
  }
  run_and_share_errors(job, [&] {
    data = saved.task.vocabulary ? read_new_text(settings.files, reading, saved.task, fits_context)
                                 : read_new_data(settings.files, reading, saved.task, needs_labels);
    notes = saved.task.check_causality(saved.model(), true);
  });
  check_same(job, {{"the size of --data", std::to_string(data->size())}});
  for (const std::string& finding : data->findings) say(job, finding);
  const InferenceUse use{
      {std::min(saved.evaluation_block, data->size())},
      true,
      evaluation_passes(saved.task, *data, saved.evaluation_block),
      saved.task.every_position && needs_labels ? "A shorter --context needs less." : ""};
  replica = load_replica(job, *device, checkpoint, saved, use, notes);
  replica->loader.threads = hardware.threads;
  for (const std::string& text : notes) note(job, text);
}

ConstTensor Scoring::forward(const Selection& selection, const Pass::Watcher& watch_input) const {
  const Batch batch = replica->loader.fetch(selection);
  Pass pass{.stream = *replica->stream, .watch_input = watch_input};
  pass.take(batch);
  return replica->model.forward(pass, batch.inputs);
}

std::unique_ptr<Replica> load_replica(const Job& job, Device& device,
                                      const io::Checkpoint& checkpoint, const SavedModel& saved,
                                      const InferenceUse& use, std::vector<std::string>& notes) {
  const auto model = [&] {
    Model frozen = saved.frozen_model(checkpoint);
    if (use.has_loss) frozen.add_loss(saved.task.loss_settings());
    return frozen;
  };
  std::optional<MetaRun> meta_run;
  run_and_share_errors(
      job, [&] { meta_run.emplace(device, model(), saved.task, use.capacity, use.passes); });
  const MemoryBudget budget(job, device);
  run_on_leader(job, [&] { check_fits(budget, meta_run->footprint, use); });
  std::ranges::move(choose_plans(job, device, meta_run->meta.library_ops()).notes,
                    std::back_inserter(notes));
  auto replica = get_and_share_errors(
      job, [&] { return std::make_unique<Replica>(device, model(), saved.task, use.capacity); });
  load_weights(job, checkpoint, *replica);
  return replica;
}

void Scoring::check_unchanged(const Job& job) const {
  run_and_share_errors(job, [&] {
    for (const io::Array* array : data->arrays()) array->check_unchanged();
  });
}

}  // namespace lockstep
