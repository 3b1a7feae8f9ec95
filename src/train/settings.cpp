#include "src/train/settings.h"

#include "io/misplaced.h"
#include "src/job/shared_errors.h"
#include "src/monitor/starts.h"
#include "src/sync/worker.h"

namespace lockstep {
namespace {

using cli::Role;

constexpr std::array<Named<std::optional<bool>>, 3> kChannelOrders{
    {{"auto", std::nullopt}, {"first", true}, {"last", false}}};

constexpr std::array<Named<std::optional<Precision>>, 5> kPrecisionChoices{
    {{"auto", std::nullopt},
     {"fp32", Precision::kFp32},
     {"tf32", Precision::kTf32},
     {"bf16", Precision::kBf16},
     {"fp16", Precision::kFp16}}};

constexpr std::array<Named<Recompute>, 3> kRecomputeChoices{
    {{"auto", Recompute::kAuto}, {"none", Recompute::kNone}, {"all", Recompute::kAll}}};

void add_data_flags(cli::Flags& flags, TrainSettings& settings) {
  DataSettings& data = settings.data;
  flags.topic("Data");
  flags.add("train", cli::samples(data.train.inputs), "",
            "Training samples: IDX, .npy, FILE.npz:NAME or FILE.h5:/NAME, or a folder with a "
            "subfolder of JPEG and PNG files for each class. With --target: a CSV or "
            "TSV file. With neither that nor labels: token ids in a .npy or .bin file, or text or "
            "JSON Lines in a file, a folder or files that match a pattern.");
  flags.add("train-labels", cli::path(data.train.labels), "", "Their classes or targets.");
  flags.add("valid", cli::samples(data.valid.inputs), "", "Validation samples.");
  flags.add("valid-labels", cli::path(data.valid.labels), "", "Their classes or targets.");
  flags.add("test", cli::samples(data.test.inputs), "",
            "Samples to score once, with the final weights.");
  flags.add("test-labels", cli::path(data.test.labels), "", "Their classes or targets.");
  flags.topic("Data", Role::kDefines);
  flags.add("valid-split", cli::number(data.valid_split, cli::kBelowOne), "",
            "Hold out this share of the training samples for validation.");
  flags.add("valid-size", cli::whole(data.valid_size, 1), "",
            "Validate on at most N samples. Alone, it holds out N training samples.");
  flags.add("valid-every", cli::steps(settings.valid_every, 1), "",
            "How often to validate. Default: after each epoch.");
  add_table_flags(flags, data.tables, true);
  flags.topic("Images", Role::kDefines);
  flags.add(
      "crop",
      {"N|HxW", [&](const std::string& text) { data.images.crop = to_spec(parse_sides(text, 1)); },
       [&] { return data.images.crop; }},
      "",
      "Cut images to this size: at random in training, and else around the centre. Pictures in a "
      "folder are first scaled to cover it.");
  flags.add(
      "random-resized-crop", cli::on_off(data.images.augmentation.resizes), "",
      "In training, scale a random 8% to 100% of each picture in a folder to the size of --crop.");
  flags.add("crop-pad", cli::whole(data.images.augmentation.pad, 0, 1 << 10), "",
            "In training, shift images at random up to N pixels past their edges.");
  flags.add("flip", cli::on_off(data.images.augmentation.flip), "",
            "In training, mirror half of the images, at random.");
  flags.add("normalize", cli::on_off(data.images.normalize), "",
            "Give each channel a mean of 0 and a deviation of 1.");
  flags.add("channels", cli::choice(data.images.channels_first, kChannelOrders), "auto",
            "Where an image has its channels. auto takes a first axis of up to 4 for them.");
  flags.topic("Text");
  flags.add(
      "tokenizer", cli::file_or_model_folder(data.tokenizer), "",
      "Cut text with this tokenizer.json, or that of a Hugging Face folder. Checkpoints keep it.");
  flags.topic("Text", Role::kDefines);
  flags.add(
      "text-field", cli::text(data.text.field, "NAME"), "text",
      "The field of JSON Lines that holds the text. With *, such a file counts as plain text.");
  flags.add("tokens", cli::choice(data.text.tokens, kTokenKinds), "words",
            "What a text is made of. A .npy file always holds ids. Give ids for nanoGPT's .bin.");
  flags.add("context", cli::whole(data.text.context, 1, Index{1} << 20), "5",
            "The tokens in a sample.");
  flags.add("min-count", cli::whole(data.text.min_count, 1), "1", "Rarer words become <unk>.");
  flags.add("vocab-size", cli::whole(data.text.largest_vocabulary, 3, Index{1} << 27), "",
            "Keep at most N words. For ids: how many there are.");
}

void add_model_flags(cli::Flags& flags, TrainSettings& settings) {
  flags.topic("Model");
  flags.add("init", cli::path(settings.init, "CHECKPOINT"), "",
            "Start from these weights. Their model and loss are the defaults.");
  flags.topic("Model", Role::kDefines);
  flags.add("replace-last", cli::on_off(settings.replace_last), "",
            "With --init: start the last layer afresh, with as many outputs as the data needs.");
  flags.add(
      "freeze", cli::list(settings.freeze, "PATTERN"), "",
      "Do not train these layers: a kind such as embedding, or a name such as residual_[1-8]. "
      "May be repeated.");
  flags.add("model", cli::text(settings.model, "LAYERS"), "",
            "A list of dense(N), conv(CHANNELS, SIZE), maxpool(K), avgpool(K), globalpool, relu, "
            "tanh, sigmoid, gelu, dropout(P), flatten, reshape(AxB), batchnorm, layernorm, "
            "rmsnorm, embedding(D), positions, attention(HEADS), swiglu(N), lstm(H), softmax_tree, "
            "softmax_forest, zeropad(TOP, BOTTOM, LEFT, RIGHT), "
            "residual{LAYERS} and repeat(TIMES){LAYERS}. "
            "N may be the word outputs: the number of classes, targets or tokens.");
  flags.add("loss", cli::choice(settings.loss, kLosses), "softmax", "What to minimise.");
  flags.add("label-smoothing", cli::number(settings.label_smoothing, cli::kBelowOne), "",
            "In training, spread this share of each label evenly over all classes.");
  flags.add("class-weights", cli::text(settings.class_weights, "balanced|W,W,..."), "",
            "In training, multiply each sample's loss by the weight of its class. balanced makes "
            "all classes count alike.");
  flags.add(
      "precision", cli::choice(settings.precision, kPrecisionChoices), "auto",
      "The type of activations, their gradients and the weights in products. Master weights "
      "and sums stay fp32. auto takes bf16 for a model with attention or convolutions if every "
      "rank's device multiplies it, and otherwise fp32.");
  flags.add("seed", cli::whole(settings.seed, 0, std::numeric_limits<Index>::max()), "0",
            "Decides every random number.");
  flags.topic("Model");
  flags.add("recompute", cli::choice(settings.recompute, kRecomputeChoices), "auto",
            "Compute the activations of residual and repeat blocks again in the backward pass, to "
            "save memory. auto recomputes as few blocks as lets the run fit. It changes no bit.");
}

void add_optimizer_flags(cli::Flags& flags, TrainSettings& settings) {
  OptimizerSettings& optimizer = settings.optimizer;
  RateSchedule& schedule = settings.schedule;
  flags.topic("Optimizer", Role::kDefines);
  flags.add("optimizer", cli::choice(optimizer.rule, kOptimizers), "sgd", "The update rule.");
  flags.add(
      "lr", cli::number(optimizer.rate, cli::kNotNegative), "",
      "The learning rate. Default: 0.01; 0.001 for adam, adamw and muon, 0.0003 for signum, 0.0001 "
      "for lion.");
  flags.add("momentum", cli::number(optimizer.momentum, cli::kBelowOne), "",
            "Default: 0 for sgd, 0.9 for signum, 0.95 for muon.");
  flags.add("beta1", cli::number(optimizer.beta1, cli::kBelowOne), "",
            "For adam, adamw, lion and the AdamW inside muon. Default: 0.9.");
  flags.add("beta2", cli::number(optimizer.beta2, cli::kBelowOne), "",
            "Default: 0.999 for adam, adamw and muon, 0.99 for lion.");
  flags.add("epsilon", cli::number(optimizer.epsilon, cli::kPositive), "",
            "Default: 1e-8 for adam, adamw and muon, 1e-7 for adagrad.");
  flags.add("weight-decay", cli::number(optimizer.decay, cli::kNotNegative), "",
            "On weights, not biases. Default: 0, or 0.01 for adamw and muon.");
  flags.add("clip-norm", cli::number(optimizer.clip_norm, cli::kNotNegative), "",
            "Limit the norm of the batch's gradient, not counting the codec's noise.");
  flags.add("clip-value", cli::number(optimizer.clip_value, cli::kNotNegative), "",
            "Then limit each of its values.");
  flags.add("max-norm", cli::number(optimizer.max_norm, cli::kNotNegative), "",
            "After each step, limit the norm of each unit's weights and of each embedding.");
  flags.add(
      "schedule",
      {"constant|cosine|linear|wsd|EPOCH:LR,...",
       [&](const std::string& text) { schedule.parse(text); }, [&] { return schedule.show(); }},
      "constant",
      "How the rate moves. wsd holds it, and lowers it linearly over the last fifth. A listed rate "
      "holds from its epoch on; the first epoch is 1.");
  flags.add("min-lr", cli::number(schedule.floor, cli::kNotNegative), "",
            "The rate at which cosine, linear and wsd end. Default: 0.");
  flags.add("warmup", cli::steps(schedule.warmup), "0",
            "Raise the rate linearly over these steps.");
}

void add_length_flags(cli::Flags& flags, TrainSettings& settings) {
  flags.topic("Length", Role::kDefines);
  flags.add("batch", cli::whole(settings.batch, 1), "256", "Samples in a step, over all ranks.");
  flags.add("micro-batch", cli::whole(settings.micro_batch, 1), "",
            "Work through a shard in pieces of N samples, to save memory.");
  flags.add("epochs", cli::whole(settings.epochs, 1, Index{1} << 24), "",
            "Passes over the training samples. Default: 10.");
  flags.add("steps", cli::whole(settings.steps, 1), "",
            "The length in steps, in place of --epochs.");
  flags.add("epoch-size", cli::whole(settings.epoch_size, 1), "",
            "Samples in an epoch. Default: all.");
  flags.add("patience", cli::whole(settings.patience, 1), "",
            "Finish after N validations in a row without a better loss.");
  flags.topic("Length");
  flags.add("stop-after", cli::whole(settings.stop_after, 0, cli::kLargestCount, "STEP"), "",
            "Pause after this step. The schedule is unchanged.");
  flags.add("time-limit", cli::duration(settings.time_limit), "",
            "Save and exit with status 75 before this much time has passed.");
}

void add_exchange_flags(cli::Flags& flags, ExchangeSettings& exchange) {
  flags.topic("Ranks", Role::kDefines);
  flags.add("codec", cli::choice(exchange.codec, kCodecs), "fp16", "How gradients travel.");
  flags.add("allreduce", cli::choice(exchange.algorithm, kAlgorithms), "auto",
            "How they are summed.");
  flags.add("shards", cli::whole(exchange.shards, 1, Index{1} << 16), "",
            "Cut each batch into N shards, and get the same bits on 1 to N ranks. Default: one for "
            "each rank.");
  LocalStepSettings& local = exchange.local;
  flags.topic("Local steps", Role::kDefines);
  flags.add(
      "sync-every", cli::whole(local.every, 1, Index{1} << 20, "H"), "1",
      "Let each shard, or with hierarchical each node, take H steps by itself between averages.");
  flags.add("sync-delay", cli::whole(local.delay, 0, Index{1} << 20, "STEPS"), "",
            "Take in an average this many steps after it was sent. Default: a quarter of H.");
  flags.add(
      "outer-lr", cli::number(local.outer_rate, cli::kPositive), "",
      "The rate of the Nesterov step that the shared weights take along an average. Default: 1.");
  flags.add("outer-momentum", cli::number(local.outer_momentum, cli::kBelowOne), "",
            "Its momentum. Default: 0.5.");
}

void add_output_flags(cli::Flags& flags, TrainSettings& settings) {
  OutputSettings& output = settings.output;
  flags.topic("Output");
  flags.add("out", cli::path(output.folder, "DIR"), "",
            "The folder for checkpoints and metrics. If it holds a run, that run is resumed.");
  flags.add("dry-run", cli::on_off(settings.dry_run), "",
            "Check the data, print the model and what a step costs, and write nothing.");
  flags.add("json", cli::on_off(settings.json), "", "With --dry-run, print the figures as JSON.");
  flags.add("from", cli::path(settings.from, "CHECKPOINT"), "",
            "Go back to this checkpoint of the run, and go on from there. Its folder is the "
            "default for --out.");
  flags.add("checkpoint-every", cli::steps(output.checkpoint_every, 1), "",
            "How often to save. Default: after each epoch.");
  flags.add("checkpoint-interval", cli::duration(output.checkpoint_interval), "15m",
            "Also save when the last checkpoint is this old.");
  flags.add("keep", cli::whole(output.keep, 1), "3", "How many numbered checkpoints to keep.");
  flags.add("trace", cli::path(output.trace), "",
            "Write a trace of all ranks for Perfetto or Chrome, and print where the time went.");
  flags.add("trace-ops", cli::on_off(output.traces_ops), "",
            "With --trace, time each op too. A layer's own time then leaves its ops out.");
  flags.add("allow-change", cli::list(settings.allow_change, "KEY"), "",
            "Resume although this flag differs from the checkpoint's. May be repeated.");
}

void check_pair(const DataFiles& files, std::string_view flag, bool labelled) {
  if (files.inputs.empty() && !files.labels.empty()) refuse("--{0}-labels needs --{0}.", flag);
  if (files.inputs.empty() || files.labels.empty() != labelled) return;
  if (labelled) refuse("--{0} needs --{0}-labels.", flag);
  refuse("--{}-labels needs --train-labels.", flag);
}

void check_pictures(const cli::Flags& flags, const DataSettings& data) {
  for (const char* name : {"train-labels", "target"}) {
    if (data.are_pictures && flags.given(name))
      refuse("--train: {} is {}, so --{} has no use: subfolders name the classes.",
             data.train.inputs.string(),
             is_directory(data.train.inputs) ? "a folder of pictures" : "a picture", name);
  }
  if (flags.given("random-resized-crop") && !data.are_pictures)
    refuse("--random-resized-crop is for a folder of pictures.");
  if (flags.given("valid") && io::holds_pictures(data.valid.inputs) != data.are_pictures)
    refuse("one of --train and --valid is a folder of pictures, and the other is not.");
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

}  // namespace

void add_train_flags(cli::Flags& flags, TrainSettings& settings) {
  add_data_flags(flags, settings);
  add_model_flags(flags, settings);
  add_optimizer_flags(flags, settings);
  add_length_flags(flags, settings);
  add_exchange_flags(flags, settings.exchange);
  add_hardware_flags(flags, settings.hardware);
  add_output_flags(flags, settings);
  flags.mutually_exclusive("steps", "epochs");
  flags.mutually_exclusive("tokens", "tokenizer");
  flags.mutually_exclusive("valid-split", "valid");
  flags.mutually_exclusive("valid-split", "valid-labels");
  for (const char* labels : {"train-labels", "valid-labels", "test-labels"})
    flags.mutually_exclusive("target", labels);
}

void recall_local_flags(const Job& job, cli::Flags& flags, TrainSettings& settings) {
  constexpr std::array kRecalled{"train",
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
                                 "recompute",
                                 "device"};
  if (flags.given("from"))
    flags.assume("out", settings.from.has_parent_path() ? settings.from.parent_path() : ".");
  StartsLog::Flags last;
  run_on_leader(job, [&] {
    if (flags.given("train") || !flags.given("out")) return;
    last = StartsLog::last_local_flags(
        (flags.given("from") && !exists(settings.output.folder / "starts.json")
             ? settings.from.parent_path()
             : settings.output.folder) /
        "starts.json");
  });
  for (const char* name : flags.given("train") ? std::span<const char* const>() : kRecalled) {
    job.broadcast(last[name]);
    run_and_share_errors(job, [&] {
      if (!last[name].empty()) flags.assume(name, last[name]);
    });
  }
  for (const cli::Flag& flag : flags.all()) {
    if (!flag.given || std::ranges::count(kRecalled, flag.name) == 0) continue;
    settings.local_flags[flag.name] = flag.value.is_path
                                          ? std::filesystem::absolute(flag.value.show()).string()
                                          : flag.value.show();
  }
}

void check_train_flags(const cli::Flags& flags, const TrainSettings& settings) {
  if (!flags.given("train") && flags.given("out") && exists(settings.output.folder / "latest.h5"))
    refuse("--train is needed: the run in {} does not say where its data lies.",
           settings.output.folder.string());
  for (const char* name : {"train", "out"}) {
    if (!flags.given(name) && !(settings.dry_run && flags.given("train")))
      refuse("--{} is needed. See lockstep train --help.", name);
  }
  const DataSettings& data = settings.data;
  if (data.is_table() && flags.given("train-labels"))
    refuse("give --target or --train-labels, not both.");
  for (const char* name : {"crop", "crop-pad", "flip", "normalize"}) {
    if (flags.given(name) && data.train.labels.empty() && !data.are_pictures)
      refuse("--{} is for arrays, with --train-labels, and for folders of pictures.", name);
  }
  if (flags.given("channels") && data.train.labels.empty())
    refuse("--channels is for arrays, with --train-labels.");
  check_pictures(flags, data);
  if (flags.given("tokenizer") && !data.is_text())
    refuse("--tokenizer is for a text, with no labels.");
  if (flags.given("tokenizer") && flags.given("tokens") && data.text.tokens != TokenKind::kIds)
    refuse("give --tokens or --tokenizer, not both.");
  if (settings.json && !settings.dry_run) refuse("--json needs --dry-run.");
  if (flags.given("replace-last") && !flags.given("init")) refuse("--replace-last needs --init.");
  check_pair(settings.data.valid, "valid", !settings.data.train.labels.empty());
  check_pair(settings.data.test, "test", !settings.data.train.labels.empty());
  if (flags.given("epochs") && flags.given("steps")) refuse("give --epochs or --steps, not both.");
  if (flags.given("valid") && settings.data.valid_split > 0)
    refuse("give --valid or --valid-split, not both.");
  std::vector<std::string> names;
  for (const cli::Flag& flag : flags.all()) names.push_back(flag.name);
  for (const std::string& key : settings.allow_change) {
    if (std::count(names.begin(), names.end(), key) > 0) continue;
    refuse(R"(--allow-change: "{}" is not a flag. Did you mean {}?)", printable(key),
           nearest_name(key, names));
  }
}

std::vector<std::string> resolve_settings(const cli::Flags& flags, TrainSettings& settings) {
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
  const DataSettings& data = settings.data;
  const bool validates = !data.valid.inputs.empty() || data.valid_split > 0 || data.valid_size > 0;
  if (!validates && (settings.patience > 0 || flags.given("valid-every"))) {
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
  std::vector<std::string> notes;
  settings.exchange.local.resolve();
  for (const char* flag : {"sync-delay", "outer-lr", "outer-momentum"}) {
    if (flags.given(flag) && settings.exchange.local.every == 1)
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
  return notes;
}

}  // namespace lockstep
