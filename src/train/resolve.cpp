#include "src/train/resolve.h"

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
                                    "device"};

void offer_last_start(const Job& job, cli::Flags& flags, const TrainSettings& settings) {
  if (flags.given("train") || !flags.given("out")) return;
  FlagValues last;
  run_on_leader(job, [&] {
    const io::Path own = settings.output.folder / "starts.json";
    last = StartsLog::last_flags(
        flags.given("from") && !exists(own) ? settings.from.parent_path() / own.filename() : own);
  });
  for (const char* name : kRecalledFlags) {
    job.broadcast(last[name]);
    run_and_share_errors(job, [&] {
      if (!last[name].empty()) flags.offer(name, last[name], cli::Source::kLastStart);
    });
  }
}

void offer_checkpoint(const SavedRun& saved, TrainFlags& bound, Notes& notes) {
  cli::Flags& flags = bound.flags;
  if (!bound.settings.precision)  // A run keeps what auto came to.
    bound.settings.precision = value_in(kPrecisions, saved.settings.at("precision"));
  const bool has_length = flags.given("epochs") || flags.given("steps");
  std::vector<std::string> kept;
  for (const cli::Flag& flag : flags.all()) {
    const std::string value = saved.setting(flag.name);
    const std::string before = flag.value.show();
    if (flag.role != cli::Role::kDefines || value.empty() ||
        (has_length && (flag.name == "epochs" || flag.name == "steps")))
      continue;
    // Those without a value so far are mostly defaults that the optimizer chose.
    if (flags.offer(flag.name, value, cli::Source::kCheckpoint) && !before.empty() &&
        before != value)
      kept.push_back(fmt::format("--{} {}", flag.name, value));
  }
  if (!kept.empty())
    notes.push_back(fmt::format("keeping {} from the checkpoint.", join(kept, ", ")));
}

void offer_initial_model(const SavedModel& initial, TrainFlags& bound) {
  cli::Flags& flags = bound.flags;
  flags.offer("loss", std::string(name_in(kLosses, initial.task.loss)), cli::Source::kInit);
  if (initial.task.vocabulary)
    flags.offer("context", std::to_string(initial.task.input.front()), cli::Source::kInit);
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
void offer_fine_tuning_defaults(TrainFlags& bound, Notes& notes) {
  std::vector<std::string> taken;
  const auto offer = [&](const std::string& name, const std::string& value) {
    if (bound.flags.offer(name, value, cli::Source::kFineTuning))
      taken.push_back(fmt::format("--{} {}", name, value));
  };
  if (!bound.flags.given("momentum")) offer("optimizer", "adamw");
  if (bound.settings.optimizer.is_adam()) offer("lr", "5e-5");
  offer("batch", "8");
  if (!bound.flags.given("steps")) offer("epochs", "3");
  if (!taken.empty())
    notes.push_back(fmt::format("fine-tuning takes the defaults {}.", join(taken, ", ")));
}

void check_given(const cli::Flags& flags, const TrainSettings& settings) {
  if (!flags.given("train") && flags.given("out") && exists(settings.output.folder / "latest.h5"))
    refuse("--train is needed: the run in {} does not say where its data lies.",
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
void complete(const cli::Flags& flags, TrainSettings& settings, Notes& notes) {
  constexpr Index kDefaultEpochs = 10;
  if (settings.model.empty()) refuse("--model is needed. See lockstep train --help.");
  resolve_tree(flags, settings);
  if (flags.given("steps")) settings.epochs = 0;
  if (flags.given("epochs")) settings.steps = 0;
  if (settings.steps == 0 && settings.epochs == 0) settings.epochs = kDefaultEpochs;
  if (settings.exchange.algorithm == Algorithm::kNative && flags.given("allreduce") &&
      !flags.given("codec")) {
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
  optimizer_after(settings.exchange.codec,
                  settings.optimizer);  // It may refuse, before data is read.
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
  if (flags.given("from"))
    flags.offer("out", from.has_parent_path() ? from.parent_path() : ".", cli::Source::kLastStart);
  offer_last_start(job, flags, bound.settings);
  run_and_share_errors(job, [&] {
    check_given(flags, bound.settings);
    bound.data.resolve(flags);  // So that bad flags are refused before --out is touched.
  });
}

TrainSettings resolve_settings(TrainFlags& bound, const SavedRun* saved, const SavedModel* initial,
                               Notes& notes) {
  if (saved != nullptr) {
    offer_checkpoint(*saved, bound, notes);
  } else if (initial != nullptr) {
    offer_initial_model(*initial, bound);
    if (initial->task.pretrained) offer_fine_tuning_defaults(bound, notes);
  }
  bound.settings.data = bound.data.resolve(bound.flags);
  complete(bound.flags, bound.settings, notes);
  TrainSettings settings = bound.settings;
  for (const cli::Flag& flag : bound.flags.all()) {
    const std::string value = flag.value.show();
    settings.sources[flag.name] = flag.source;
    if (flag.role == cli::Role::kDefines) settings.defining[flag.name] = value;
    if (flag.given() && std::ranges::count(kRecalledFlags, flag.name) > 0)
      settings.recalled[flag.name] =
          flag.value.is_path ? std::filesystem::absolute(value).string() : value;
  }
  return settings;
}

}  // namespace lockstep
