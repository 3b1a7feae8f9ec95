#include "src/train/resolve.h"

#include <bit>

#include "src/checkpoint/go_back.h"
#include "src/job/shared_errors.h"
#include "src/monitor/starts.h"
#include "src/sync/worker.h"

namespace lockstep {
namespace {

constexpr std::array kRecalledFlags{"train",
                                    "train-labels",
                                    "valid",
                                    "valid-labels",
                                    "test",
                                    "test-labels",
                                    "delimiter",
                                    "decimal",
                                    "header",
                                    "dates",
                                    "checkpoint-every",
                                    "checkpoint-interval",
                                    "keep",
                                    "part-size",
                                    "recompute",
                                    "partition",
                                    "store",
                                    "site-wait",
                                    "device"};

bool is_length(const std::string& flag) { return flag == "epochs" || flag == "steps"; }
bool has_length(const cli::Flags& flags) { return flags.given("epochs") || flags.given("steps"); }

// People who give a rate and name no optimizer have SGD's in mind, which would be too high for
// Adam.
bool implies_sgd(const cli::Flags& flags, const TrainSettings& settings) {
  return flags.given("lr") || flags.given("momentum") || !settings.schedule.from_epoch.empty();
}

void offer_last_start(const Job& job, cli::Flags& flags, const TrainSettings& settings) {
  if (!flags.given("out")) return;
  FlagValues last;
  run_on_leader(job, [&] {
    const io::Path own = settings.output.folder / "starts.json";
    const bool is_branch = flags.given("from") && !exists(own);
    StartsLog::Recalled recalled;
    try {
      recalled =
          StartsLog::last_flags(is_branch ? settings.from.parent_path() / own.filename() : own);
    } catch (const Error&) {
      if (!flags.given("train")) throw;
    }
    last = recalled.local;
    if (flags.given("train")) {  // A smaller default would delete checkpoints.
      last = {{"keep", last["keep"]},
              {"part-size", last["part-size"]},
              {"store", exists(settings.output.folder / "latest.h5") ? last["store"] : ""}};
    } else if (!flags.given("from") && !flags.has_config()) {
      last.merge(recalled.pending);
    }
  });
  const bool keeps_length = !has_length(flags);
  for (const cli::Flag& flag : flags.all()) {
    std::string& value = last[flag.name];
    job.broadcast(value);
    if (!value.empty() && (keeps_length || !is_length(flag.name)))
      run_and_share_errors(job, [&] { flags.offer(flag.name, value, cli::Source::kLastStart); });
  }
}

void offer_checkpoint(const SavedRun& saved, TrainFlags& bound, Notes& notes) {
  cli::Flags& flags = bound.flags;
  TrainSettings& settings = bound.settings;
  // What has left the config file goes back to its default, and so shows as a change.
  const auto has_left = [&](const std::string& key) {
    return flags.has_config() && saved.config_keys.contains(key) && !flags.given(key);
  };
  for (const std::string key :
       {"init", "epochs", "steps"}) {  // These have no default that would show.
    if (has_left(key) && !settings.allows_change(key) && !(is_length(key) && has_length(flags)))
      refuse(
          "{0} holds a run with other settings: {1} has left the config file. Choose another "
          "--out, or add --allow-change {1}.",
          settings.output.folder.string(), key);
  }
  if (!settings.precision && !has_left("precision"))  // A run keeps what auto came to.
    settings.precision = value_in(kPrecisions, saved.settings.at("precision"));
  std::vector<std::string> kept;
  for (const cli::Flag& flag : flags.all()) {
    const std::string value = saved.setting(flag.name);
    const std::string before = flag.value.show();
    if (flag.role != cli::Role::kDefines || value.empty() || has_left(flag.name) ||
        (has_length(flags) && is_length(flag.name)))
      continue;
    // Those without a value so far are mostly defaults that the program chose.
    if (flags.offer(flag.name, value, cli::Source::kCheckpoint) && !before.empty() &&
        before != value)
      kept.push_back(fmt::format("--{} {}", flag.name, value));
  }
  if (!kept.empty())
    notes.push_back(fmt::format("keeping {} from the checkpoint.", join(kept, ", ")));
}

// A model keeps its vocabulary, so the flags that would make another must be those that made it.
void check_vocabulary_flags(const SavedModel& initial, const cli::Flags& flags) {
  for (const cli::Flag& flag : flags.all()) {
    const std::string value = flag.value.show();
    if ((flag.name == "min-count" || flag.name == "vocab-size") && flag.given() &&
        value != initial.setting(flag.name) && value != std::to_string(initial.task.outputs))
      refuse("--{} does not apply: the model of --init keeps its vocabulary. Leave the flag out.",
             flag.name);
  }
}

void offer_initial_model(const SavedModel& initial, TrainFlags& bound, Notes& notes) {
  cli::Flags& flags = bound.flags;
  flags.offer("loss", std::string(name_in(kLosses, initial.task.loss)), cli::Source::kInit);
  if (initial.task.vocabulary) {
    flags.offer("context", std::to_string(initial.task.input.front()), cli::Source::kInit);
    check_vocabulary_flags(initial, flags);
  }
  for (const char* name : {"split-seed", "stored-axes", "pixel-labels"}) {
    if (!initial.setting(name).empty())
      flags.offer(name, initial.setting(name), cli::Source::kInit);
  }
  std::vector<std::string> frozen = split(initial.setting("untrainable"), ',');
  if (bound.settings.replace_last) std::erase(frozen, initial.model().graph().last_weighted().name);
  if (const std::string names = join(frozen, ",");
      !names.empty() && flags.offer("freeze", names, cli::Source::kInit))
    notes.push_back(
        fmt::format("{} stay frozen, as in Keras. --freeze none trains them.", printable(names)));
  const bool keeps_adapter =
      !flags.given("lora") || bound.settings.lora.rank == initial.adapters().rank;
  for (const char* name : {"lora", "lora-alpha", "lora-layers"}) {
    if (keeps_adapter && !initial.setting(name).empty())
      flags.offer(name, initial.setting(name), cli::Source::kInit);
  }
  if (flags.given("model")) return;
  std::vector<LayerSpec> layers = parse_model(initial.settings.at("model"));
  if (bound.settings.replace_last) {
    if (layers.back().kind != "dense")
      refuse(
          "--replace-last: the model of --init ends with {}, not with dense. Give the new one as "
          "--model.",
          layers.back().kind);
    layers.back().arguments.front().value = "outputs";
  }
  flags.offer("model", to_spec(layers), cli::Source::kInit);
}

// The defaults for a new model would wreck a pretrained one in a few steps.
void offer_fine_tuning_defaults(TrainFlags& bound, bool is_text, const SavedRun* saved,
                                Notes& notes) {
  std::vector<std::string> taken;
  const auto offer = [&](const std::string& name, const std::string& value) {
    if (saved != nullptr && saved->setting(name).empty()) return;  // It went without.
    if (bound.flags.offer(name, value, cli::Source::kFineTuning))
      taken.push_back(fmt::format("--{} {}", name, value));
  };
  if (!bound.flags.given("momentum")) offer("optimizer", "adamw");
  if (bound.settings.optimizer.is_adam())
    offer("lr", !is_text ? "5e-4" : bound.settings.lora.rank > 0 ? "2e-4" : "5e-5");
  offer("schedule", "linear");
  offer("clip-norm", "1");
  if (is_text) offer("documents", "apart");
  offer("batch", is_text ? "8" : "16");
  if (bound.settings.steps == 0) offer("epochs", is_text ? "3" : "10");
  if (!taken.empty())
    notes.push_back(fmt::format("fine-tuning takes the defaults {}.", join(taken, ", ")));
}

// A store is far away, so its rounds are long and small. Muon is what keeps their loss low.
void offer_site_defaults(TrainFlags& bound, bool is_pretrained, Notes* notes) {
  std::vector<std::string> taken;
  const auto offer = [&](const std::string& name, const std::string& value) {
    if (bound.flags.offer(name, value, cli::Source::kImplied))
      taken.push_back(fmt::format("--{} {}", name, value));
  };
  offer("sync-every", bound.settings.exchange.local.is_sparse ? "20" : "40");
  offer("codec", "2bit");
  if (!is_pretrained && !implies_sgd(bound.flags, bound.settings)) offer("optimizer", "muon");
  if (notes != nullptr && !taken.empty())
    notes->push_back(fmt::format("--store takes the defaults {}.", join(taken, ", ")));
}

void check_sites(const cli::Flags& flags, const TrainSettings& settings) {
  const SiteSettings& sites = settings.exchange.local.sites;
  if (sites.store.empty()) {
    if (sites.is_on()) refuse("a run with --sites needs --store.");
    for (const char* flag : {"site", "min-sites", "site-wait"}) {
      if (flags.given(flag)) refuse("--{} needs --store.", flag);
    }
    return;
  }
  if (!sites.is_on() || sites.site < 0)
    refuse(
        "--store needs --sites, which is their number, and --site, which is this one's, from 0.");
  if (sites.site >= sites.count())
    refuse("there is no --site {} among {}: they count from 0.", sites.site,
           count_of(sites.count(), "site"));
  if (sites.min_sites > sites.count())
    refuse("--min-sites {} is more than the {}.", sites.min_sites, count_of(sites.count(), "site"));
  if (settings.patience > 0)
    refuse(
        "--patience cannot be used with --store: sites on different hardware could stop at "
        "different steps. Each site's best.h5 has the best step anyway.");
}

void check_given(const cli::Flags& flags, const TrainSettings& settings) {
  if (!flags.given("train") && flags.given("out") && exists(settings.output.folder / "latest.h5"))
    refuse("--train is needed: the run in {} does not say where its data lies.",
           settings.output.folder.string());
  if (!flags.given("train") && flags.given("out") &&
      (flags.given("from") || exists(settings.output.folder / "summary.json")))
    refuse(
        "--train is needed: {} holds no run that has saved a checkpoint. Give the whole command "
        "again.",
        settings.output.folder.string());
  for (const char* name : {"train", "out"}) {
    if (!flags.given(name) && !(settings.dry_run && flags.given("train")))
      refuse("--{} is needed. See lockstep train --help.", name);
  }
  if (settings.json && !settings.dry_run) refuse("--json needs --dry-run.");
  if (flags.given("replace-last") && !flags.given("init")) refuse("--replace-last needs --init.");
  if (flags.given("epochs") && flags.given("steps")) refuse("give --epochs or --steps, not both.");
  std::vector<std::string> names;
  for (const cli::Flag& flag : flags.all()) names.push_back(flag.name);
  for (const std::string& key : settings.allow_change) {
    if (std::count(names.begin(), names.end(), key) > 0) continue;
    refuse(R"(--allow-change: "{}" is not a flag. Did you mean {}?)", printable(key),
           nearest_name(key, names));
  }
}

// A tree is both a loss and the last layer. Either one implies the other.
void resolve_tree(const cli::Flags& flags, TrainSettings& settings) {
  const std::vector<LayerSpec> layers = parse_model(settings.model);
  const bool text = layers.front().kind == "embedding";
  if (settings.data.is_text() && !text)
    refuse(
        "--train needs --train-labels, for a table --target, or for a text a --model that starts "
        "with embedding.");
  std::string in_model = layers.back().kind;
  std::ranges::replace(in_model, '_', '-');
  const std::string_view loss = name_in(kLosses, settings.loss);
  if (in_model == "softmax-tree" || in_model == "softmax-forest") {
    if (flags.given("loss") && in_model != loss)
      refuse("--loss {} does not go with the layer {}.", loss, layers.back().kind);
    settings.loss = value_in(kLosses, in_model);
  } else if (is_tree(settings.loss)) {
    settings.model += settings.loss == LossKind::kTree ? " softmax_tree" : " softmax_forest";
  }
  if (settings.label_smoothing > 0 && settings.loss != LossKind::kSoftmax)
    refuse("--label-smoothing needs --loss softmax.");
  if (settings.data.is_text() && !takes_classes(settings.loss))
    refuse("--loss {} is not for text. Use softmax, softmax-tree or softmax-forest.", loss);
}

// Fills in the defaults that depend on other settings.
void complete(cli::Flags& flags, TrainSettings& settings, Notes& notes) {
  if (settings.model.empty()) refuse("--model is needed. See lockstep train --help.");
  resolve_tree(flags, settings);
  if (implies_sgd(flags, settings)) flags.offer("optimizer", "sgd", cli::Source::kImplied);
  for (const char* flag : {"lora-alpha", "lora-layers"}) {
    if (flags.given(flag) && settings.lora.rank == 0) refuse("--{} needs --lora.", flag);
  }
  if (settings.lora.alpha == 0) settings.lora.alpha = 2 * static_cast<double>(settings.lora.rank);
  if (flags.given("steps")) settings.epochs = 0;
  if (flags.given("epochs")) settings.steps = 0;
  check_sites(flags, settings);
  if (settings.exchange.algorithm == Algorithm::kNative && flags.given("allreduce") &&
      !flags.given("codec") && !flags.given("store")) {
    settings.exchange.codec = Codec::kFp32;
  }
  if (!settings.data.validates() && (settings.patience > 0 || flags.given("valid-every"))) {
    refuse("--{} needs --valid, --valid-split or --valid-size.",
           settings.patience > 0 ? "patience" : "valid-every");
  }
  if (settings.exchange.algorithm == Algorithm::kNative &&
      settings.exchange.codec == Codec::kFp16 && settings.precision == Precision::kFp16) {
    refuse(
        "--allreduce native --codec fp16 would overflow on the scaled gradients of --precision "
        "fp16. Use --codec bf16.");
  }
  if (settings.exchange.local.are_taken() && settings.exchange.codec == Codec::kVote)
    refuse(
        "--sync-every cannot be used with --codec vote: an average needs sizes, and a vote gives "
        "signs. Use 1bit or 2bit.");
  if (settings.exchange.local.is_sparse && !settings.exchange.local.are_taken())
    refuse("--codec sparse is for the updates of local steps. Add --sync-every 20.");
  if (flags.given("sparse-share") && !settings.exchange.local.is_sparse)
    refuse("--sparse-share needs --codec sparse.");
  optimizer_after(settings.exchange.codec,
                  settings.optimizer);  // It may refuse, before data is read.
  // Outer momentum multiplies the inner rate. Muon gains by it, whereas AdamW at its best rate
  // loses.
  if (settings.optimizer.is_muon() && !settings.exchange.local.outer_momentum)
    settings.exchange.local.outer_momentum = 0.5;
  settings.exchange.local.resolve();
  for (const char* flag : {"sync-delay", "outer-lr", "outer-momentum"}) {
    if (flags.given(flag) && !settings.exchange.local.are_taken())
      notes.push_back(fmt::format("--{} has no effect without --sync-every.", flag));
  }
  for (const std::string& flag : settings.optimizer.resolve()) {
    if (!flags.given(flag)) continue;
    notes.push_back(fmt::format("--{} has no effect with --optimizer {}.", flag,
                                name_in(kOptimizers, settings.optimizer.rule)));
  }
  if (flags.given("min-lr") && !settings.schedule.decays())
    notes.emplace_back("--min-lr has no effect without --schedule cosine, linear or wsd.");
  if (settings.schedule.decays() && settings.schedule.floor > settings.optimizer.rate)
    refuse("--min-lr {} is above the learning rate of {}.", settings.schedule.floor.value_or(0),
           settings.optimizer.rate.value_or(0));
}

}  // namespace

void resolve_local_flags(const Job& job, TrainFlags& bound) {
  cli::Flags& flags = bound.flags;
  const io::Path& from = bound.settings.from;
  if (flags.given("from")) flags.offer("out", run_folder_of(from), cli::Source::kLastStart);
  offer_last_start(job, flags, bound.settings);
  run_and_share_errors(job, [&] {
    check_given(flags, bound.settings);
    bound.data.resolve(flags);  // So that bad flags are refused before --out is touched.
  });
}

TrainSettings resolve_settings(TrainFlags& bound, const SavedRun* saved, const SavedModel* initial,
                               Notes& notes) {
  if (saved == nullptr && initial == nullptr && bound.settings.lora.rank > 0 &&
      !bound.settings.dry_run)
    refuse("--lora needs --init.");
  const SavedModel* start = saved != nullptr ? saved : initial;
  const bool is_pretrained = start != nullptr && start->task.pretrained;
  if (bound.flags.given("store"))
    offer_site_defaults(bound, is_pretrained, saved == nullptr ? &notes : nullptr);
  if (saved != nullptr) {
    offer_checkpoint(*saved, bound, notes);
  } else if (initial != nullptr) {
    offer_initial_model(*initial, bound, notes);
  }
  if (is_pretrained)
    offer_fine_tuning_defaults(bound, start->task.vocabulary != nullptr, saved, notes);
  bound.settings.data = bound.data.resolve(bound.flags);
  complete(bound.flags, bound.settings, notes);
  TrainSettings settings = bound.settings;
  for (const cli::Flag& flag : bound.flags.all()) {
    const std::string value = flag.value.show();
    settings.sources[flag.name] = flag.source;
    if (flag.role == cli::Role::kDefines) settings.defining[flag.name] = value;
    if (flag.given() && std::ranges::count(kRecalledFlags, flag.name) > 0)
      settings.recalled.local[flag.name] =
          flag.value.is_local_path(value) ? std::filesystem::absolute(value).string() : value;
    if (flag.given() && (flag.role == cli::Role::kDefines || flag.name == "allow-change"))
      settings.recalled.pending[flag.name] = value;
    if (flag.source == cli::Source::kConfig) settings.config_keys.insert(flag.name);
  }
  if (saved != nullptr && !bound.flags.has_config()) settings.config_keys = saved->config_keys;
  return settings;
}

// Small data needs small batches and many epochs to get enough steps. Neither depends on the ranks.
TrainSettings resolve_length(TrainSettings settings, const TrainData& data, Notes& notes) {
  constexpr Index kEnoughSteps = 5000;
  constexpr Index kLargestBatch = 256;
  constexpr Index kFewestEpochs = 10;
  std::vector<std::string> chosen;
  const auto choose = [&](const std::string& flag, Index& setting, Index value) {
    settings.defining[flag] = std::to_string(setting = value);
    chosen.push_back(fmt::format("--{} {}", flag, value));
  };
  const bool is_text = settings.data.is_text();
  const Index samples = settings.epoch_size > 0 ? settings.epoch_size : data.train->size();
  if (settings.batch == 0) {
    const Index suited = std::clamp<Index>(
        static_cast<Index>(std::bit_floor(static_cast<size_t>(samples / 32))), 32, kLargestBatch);
    choose("batch", settings.batch,
           is_text || settings.exchange.local.are_taken()
               ? kLargestBatch
               : std::max(suited, settings.exchange.shards));
  }
  if (settings.steps == 0 && settings.epochs == 0)
    choose("epochs", settings.epochs,
           is_text ? kFewestEpochs
                   : std::clamp<Index>(kEnoughSteps / ceil_div(samples, settings.batch),
                                       kFewestEpochs, 200));
  if (settings.sources.at("schedule") == cli::Source::kFineTuning &&
      settings.sources.at("warmup") == cli::Source::kDefault) {
    const Index steps =
        settings.steps > 0 ? settings.steps : settings.epochs * ceil_div(samples, settings.batch);
    choose("warmup", settings.schedule.warmup, ceil_div(3 * steps, 100));
  }
  if (data.train->is_packed()) {
    constexpr Index kTokensAtOnce = 2048;
    auto& text = std::get<CorpusSettings>(settings.data.kind);
    if (text.fits_context) choose("context", text.text.context, data.task.input.front());
    if (settings.micro_batch == 0)
      choose("micro-batch", settings.micro_batch,
             std::max<Index>(1, kTokensAtOnce / text.text.context));
    if (!data.example.empty() && text.loss_on.empty()) settings.defining["loss-on"] = "answers";
  }
  if (!chosen.empty())
    notes.push_back(fmt::format("for this data, it takes {}.", join(chosen, " and ")));
  return settings;
}

}  // namespace lockstep
