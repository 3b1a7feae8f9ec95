#include "src/train/definition.h"

#include "src/checkpoint/restore.h"
#include "src/data/training/class_weights.h"
#include "src/job/version.h"
#include "src/train/initial_model.h"
#include "src/train/resolve.h"
#include "src/train/resume.h"

namespace lockstep {
namespace {

constexpr Index kMostScoredSequences = 16;

std::vector<std::string> check_precision(Precision precision, const Device& device) {
  if (device.multiplies(working_type(precision))) return {};
  if (!device.is_host())
    refuse("--precision bf16 needs a newer GPU than {}. Use fp16.", device.model());
  return {
      fmt::format("{0} products are worked out in fp32 on this CPU, so --precision {0} halves the "
                  "activations, but saves no time.",
                  name_in(kPrecisions, precision))};
}

Precision automatic_precision(const Model& model, const Hardware& hardware) {
  const bool pays = std::ranges::any_of(
      model.nodes(), [](const Node& node) { return node.traits().wants_16_bits; });
  return pays && hardware.multiplies_bf16 ? Precision::kBf16 : Precision::kFp32;
}

// A table's columns keep their meaning and their scale for as long as the run goes on.
bool keeps_columns(const SavedRun& saved, const TrainSettings& settings) {
  const auto is_unchanged = [&](const char* flag) {
    return saved.setting(flag) == settings.defining.at(flag);
  };
  return saved.task.schema &&
         std::ranges::all_of(std::array{"target", "ignore", "categorical", "numeric", "loss"},
                             is_unchanged);
}

DataRequest request_data(const StartingPoint& start, const TrainSettings& settings,
                         const Hardware& hardware) {
  DataRequest request{settings.data, settings.model, settings.loss, settings.epoch_size > 0,
                      hardware.threads};
  request.is_for_gpu = !hardware.device->is_host();
  const std::optional<SavedRun>& saved = start.saved;
  if (saved && (saved->digests.contains("init") || keeps_columns(*saved, settings))) {
    request.inherited = {saved->task};
  } else if (start.initial_model) {
    const SavedModel& initial = *start.initial_model;
    Task task = initial.task;
    const bool keeps_base = settings.lora.rank > 0 && initial.adapters() == settings.lora;
    if (task.pretrained && initial.settings.contains("seed") && !keeps_base) {
      auto changed = std::make_shared<Pretrained>(*task.pretrained);
      changed->is_changed = true;
      task.pretrained = std::move(changed);
    }
    request.inherited = {std::move(task), !settings.replace_last};
  }
  request.has_default_loss = settings.sources.at("loss") == cli::Source::kDefault;
  if (saved) {
    request.resumed = &saved->task;
    request.trained_on = saved->trained_on;
  } else if (start.initial_model) {
    request.trained_on = start.initial_model->trained_on;
    request.refuses_seen_samples =
        !settings.replace_last && !settings.allows_change(settings.data.hold_out_flag());
  }
  return request;
}

void check_local_steps(const TrainSettings& settings, const SavedRun& run) {
  const Index every = settings.exchange.local.every;
  const SiteSettings& sites = settings.exchange.local.sites;
  const Range batch{0, std::min(settings.batch, run.train_samples)};
  if (settings.exchange.local.divides_job() && settings.batch < run.plan.shards())
    refuse("--batch {} leaves some of the {} no samples for their local steps.", settings.batch,
           count_of(run.plan.shards(), "shard"));
  if (sites.is_on() && sites.share_of(batch, sites.count() - 1).empty())
    refuse("a batch of {} leaves site {} no samples. Raise --batch.", batch.size(),
           sites.count() - 1);
  const Index validates_every =
      settings.valid_every > 0 ? settings.valid_every : ceil_div(run.train_samples, settings.batch);
  if (settings.patience > 0 && validates_every < every)
    refuse(
        "--patience would run out on weights that stand still: they move every {} steps, and are "
        "validated every {}. Raise --valid-every.",
        every, validates_every);
}

void continue_from(const SavedRun& saved, const TrainSettings& settings, SavedRun& run,
                   Notes& notes) {
  if (settings.exchange.local.sites.is_on() && saved.site.run.empty())
    refuse(
        "{} holds a run that did not begin in a store. Choose another --out, and give every site "
        "its latest.h5 as --init.",
        settings.output.folder.string());
  if (saved.setting("site") != run.setting("site"))
    refuse("{} holds site {}, and cannot go on as site {}. Give each site an --out of its own.",
           settings.output.folder.string(), saved.setting("site"), run.setting("site"));
  run.site = saved.site;
  TrainState& state = run.state = saved.state;
  if (state.offset >= run.train_samples) {  // The user has swapped in fewer samples.
    state.offset = 0;
    ++state.epochs_done;
  }
  notes.add(check_changes(saved, run, settings));
  if (!unchanged(
          saved, run,
          {"valid", "valid-labels", "valid-split", "valid-size", "valid-by", "split-seed", "loss"}))
    state.best_step = state.validations_since_best = 0;
}

}  // namespace

void RunDefinition::prepare(Model& built, Precision precision) const {
  built.add_adapters(settings.lora);
  if (!settings.freeze.empty()) built.freeze(settings.freeze);
  take_stored_types(built.parameters(), start.weights());
  built.set_precision(precision);
  LossSettings loss = data.task.loss_settings();
  loss.smoothing = static_cast<float>(settings.label_smoothing);
  loss.class_weights = data.class_weights;
  built.add_loss(std::move(loss));
}

Index evaluation_block_for(const TrainSettings& settings, const Task& task) {
  return std::min({task.every_position ? kMostScoredSequences : kLargestEvaluationBlock,
                   settings.batch,
                   settings.micro_batch > 0 ? settings.micro_batch : settings.batch});
}

RunDefinition define_run(StartingPoint& start, const TrainSettings& given, const Hardware& hardware,
                         Notes& notes) {
  std::optional<SavedRun>& saved = start.saved;
  TrainData data;
  Model model = read_data(request_data(start, given, hardware), data);
  const TrainSettings settings = resolve_length(given, data, notes);
  data.class_weights = class_weights_for(settings.class_weights, data);
  if (start.initial) {
    data.digests["init"] = start.initial_digest;
  } else if (saved && saved->digests.contains("init")) {
    data.digests["init"] = saved->digests.at("init");
  }
  notes.add(
      data.task.check_causality(model, saved && saved->setting("model") == model.canonical_spec()));
  const Precision precision = settings.precision.value_or(automatic_precision(model, hardware));
  notes.add(check_precision(precision, *hardware.device));
  if (!saved && start.initial) select_initial_weights(*start.initial, settings, model, notes);

  SavedRun run{{settings.defining, data.task, evaluation_block_for(settings, data.task)},
               data.digests,
               settings.epoch_size > 0 ? settings.epoch_size : data.train->size()};
  run.trained_on = data.trained_on;
  run.config_keys = settings.config_keys;
  for (const auto& [flag, digest] : data.digests) {
    if (saved && saved->train_samples == run.train_samples && saved->digests.contains(flag) &&
        saved->digests[flag].empty())
      saved->digests[flag] = digest;
  }
  // A checkpoint keeps what these two came to.
  run.settings["model"] = model.canonical_spec();
  run.settings["precision"] = name_in(kPrecisions, precision);
  run.origin = {version(), build_digest(), hardware.device->model()};
  RunDefinition defined{std::move(model), std::move(data), std::move(run), start, settings};
  defined.prepare(defined.model, precision);
  const Parameters& parameters = defined.model.parameters();
  const ExchangeSettings exchange = settings.exchange.within_job(hardware.topology);
  defined.run.plan = saved && unchanged(*saved, defined.run, {"shards", "allreduce", "codec"})
                         ? continue_exchange(saved->plan, exchange, hardware, parameters)
                         : plan_exchange(exchange, hardware, parameters);
  check_local_steps(settings, defined.run);
  if (saved) continue_from(*saved, settings, defined.run, notes);
  return defined;
}

}  // namespace lockstep
