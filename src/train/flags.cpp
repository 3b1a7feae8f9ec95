#include "src/train/flags.h"

#include <fmt/ranges.h>

#include "collectives/outer/objects.h"

namespace lockstep {
namespace {

using cli::Role;

constexpr std::array<Named<std::optional<Precision>>, 5> kPrecisionChoices{
    {{"auto", std::nullopt},
     {"fp32", Precision::kFp32},
     {"tf32", Precision::kTf32},
     {"bf16", Precision::kBf16},
     {"fp16", Precision::kFp16}}};

constexpr std::array<Named<Recompute>, 3> kRecomputeChoices{
    {{"auto", Recompute::kAuto}, {"none", Recompute::kNone}, {"all", Recompute::kAll}}};

constexpr std::array<Named<PartitionChoice>, 3> kPartitionChoices{
    {{"auto", PartitionChoice::kAuto},
     {"none", PartitionChoice::kNone},
     {"node", PartitionChoice::kNode}}};

void add_model_flags(cli::Flags& flags, TrainSettings& settings) {
  flags.topic("Model");
  flags.add("init", cli::path(settings.init, "CHECKPOINT"), "",
            "Start from these weights. Their model and loss are the defaults.");
  flags.topic("Model", Role::kDefines);
  flags.add("replace-last", cli::on_off(settings.replace_last), "",
            "With --init: start the last layer afresh, with as many outputs as the data needs.");
  flags.add("freeze", cli::list(settings.freeze, "PATTERN"), "",
            "Do not train these layers: a kind such as embedding, or a name such as "
            "residual_[1-8], or none. May be repeated.");
  flags.add("lora",
            {"RANK",
             [&](const std::string& text) { settings.lora.rank = cli::parse_whole(text, 0, 4096); },
             [&] { return settings.lora.rank > 0 ? std::to_string(settings.lora.rank) : ""; }},
            "",
            "Freeze the model of --init, and train adapters of this rank. 0 merges those that it "
            "has into it.");
  flags.add("lora-alpha",
            {"X",
             [&](const std::string& text) {
               settings.lora.alpha = cli::parse_number(text, cli::kPositive);
             },
             [&] { return settings.lora.alpha > 0 ? fmt::format("{}", settings.lora.alpha) : ""; }},
            "", "An adapter is scaled by alpha / rank. Default: twice the rank.");
  flags.add("lora-layers", cli::list(settings.lora.layers, "PATTERN"), "",
            "The projections to adapt: a part such as q or down, or a pattern as for --freeze. "
            "Default: all inside blocks.");
  flags.add("model", cli::text(settings.model, "LAYERS"), "",
            "A list of dense(N), conv(CHANNELS, SIZE), maxpool(K), avgpool(K), globalpool, relu, "
            "leaky_relu(SLOPE), tanh, sigmoid, gelu, rescale(SCALE, OFFSET), dropout(P), flatten, "
            "reshape(AxB), batchnorm, layernorm, "
            "rmsnorm, embedding(D), positions, attention(HEADS), swiglu(N), geglu(N), lstm(H), "
            "softmax_tree, "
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
  flags.add("partition", cli::choice(settings.partition, kPartitionChoices), "auto",
            "Divide the optimizer's state and the master weights among the ranks of each node. "
            "auto does so where that is faster, or needed to fit. It changes no bit.");
}

void add_optimizer_flags(cli::Flags& flags, TrainSettings& settings) {
  OptimizerSettings& optimizer = settings.optimizer;
  RateSchedule& schedule = settings.schedule;
  flags.topic("Optimizer", Role::kDefines);
  flags.add("optimizer", cli::choice(optimizer.rule, kOptimizers), "adamw",
            "The update rule. --lr, --momentum or a list of rates without it mean sgd.");
  flags.add("lr", cli::number(optimizer.rate, cli::kNotNegative), "",
            "The learning rate. Default: 0.001 for adam, adamw and muon, 0.01 for sgd and adagrad, "
            "0.0003 for signum, 0.0001 for lion.");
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
  flags.add("batch", cli::whole(settings.batch, 1), "",
            "Samples in a step, over all ranks. Default: 256, and down to 32 for fewer than 8,192 "
            "samples.");
  flags.add("micro-batch", cli::whole(settings.micro_batch, 1), "",
            "Work through a shard in pieces of N samples, to save memory. Examples fill the room "
            "of N contexts.");
  flags.add("epochs", cli::whole(settings.epochs, 1, Index{1} << 24), "",
            "Passes over the training samples. Default: from 10 to 200, so as to make about 5,000 "
            "steps; 10 for a text.");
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

cli::Value codec_choice(ExchangeSettings& exchange) {
  std::vector<std::string> names = names_in(kCodecs);
  names.emplace_back("sparse");
  return {
      join(names, "|"),
      [&exchange, names](const std::string& name) {
        if (std::ranges::count(names, name) == 0) refuse_name(name, names);
        exchange.local.is_sparse = name == "sparse";
        // The choice of workers goes by whether the codec is coarse.
        exchange.codec = exchange.local.is_sparse ? Codec::kTwoBit : value_in(kCodecs, name);
      },
      [&exchange] {
        return std::string(exchange.local.is_sparse ? "sparse" : name_in(kCodecs, exchange.codec));
      }};
}

cli::Value shares_of_sites(std::vector<Index>& shares) {
  return {"N|SHARE,SHARE,...",
          [&shares](const std::string& text) {
            const std::vector<std::string> words = split(text, ',');
            const Index count =
                words.size() > 1 ? std::ssize(words) : cli::parse_whole(text, 1, outer::kMostSites);
            shares.assign(count, 1);
            for (size_t i = 0; words.size() > 1 && i < words.size(); ++i)
              shares[i] = cli::parse_whole(trim(words[i]), 1, Index{1} << 20);
            const Index common =
                std::reduce(shares.begin(), shares.end(), Index{0}, std::gcd<Index, Index>);
            for (Index& share : shares) share /= common;
          },
          [&shares] {
            if (std::ranges::count(shares, 1) < std::ssize(shares))
              return fmt::to_string(fmt::join(shares, ","));
            return shares.empty() ? "" : std::to_string(shares.size());
          }};
}

void add_site_flags(cli::Flags& flags, SiteSettings& sites) {
  flags.topic("Sites");
  flags.add("store", store_name(sites.store), "",
            "Be one of several jobs that train one model, and meet only here. It brings the "
            "defaults --codec 2bit, --sync-every 40 or under sparse 20, and for a new model "
            "--optimizer muon.");
  flags.add("site-wait", cli::duration(sites.wait), "30m",
            "How long to wait for other sites or for the store, before saving and exiting with "
            "status 75.");
  flags.topic("Sites", Role::kDefines);
  flags.add("sites", shares_of_sites(sites.shares), "",
            "How many sites there are, or each one's share of a batch, as in 1,3.");
  flags.add("site", cli::whole(sites.site, 0, outer::kMostSites, "K"), "",
            "Which of them this job is, from 0.");
  flags.add("min-sites", cli::whole(sites.min_sites, 1, outer::kMostSites), "",
            "After --site-wait, let a round close with so many sites. Default: all.");
}

void add_exchange_flags(cli::Flags& flags, ExchangeSettings& exchange) {
  flags.topic("Ranks", Role::kDefines);
  flags.add("codec", codec_choice(exchange), "fp16",
            "How gradients travel, or the updates of local steps. sparse is only for those.");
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
            "Workers apply each average this many steps after they sent it. Default: a quarter of "
            "H, or half between sites.");
  flags.add("outer-lr", cli::number(local.outer_rate, cli::kPositive), "",
            "The rate of the Nesterov step that the global weights take along an average. Default: "
            "1, or 1.4 under sparse.");
  flags.add("outer-momentum", cli::number(local.outer_momentum, cli::kBelowOne), "",
            "Its momentum. Default: 0.5 under Muon, else 0.");
  flags.add("sparse-share", cli::number(local.sparse_share, {.high = 1, .takes_low = false}), "",
            "The share of an update's values that --codec sparse sends. Default: 0.0625.");
  add_site_flags(flags, local.sites);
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
  flags.add("part-size", cli::number(output.part_mib, {.low = 0.001, .high = 1e9}), "1024",
            "A checkpoint of more MiB than this is saved in parts of about this size.");
  flags.add("trace", cli::path(output.trace), "",
            "Write a trace of all ranks for Perfetto or Chrome, and print where the time went.");
  flags.add("trace-ops", cli::on_off(output.traces_ops), "",
            "With --trace, time each op too. A layer's own time then leaves its ops out.");
  flags.add("allow-change", cli::list(settings.allow_change, "KEY"), "",
            "Resume although this flag differs from the checkpoint's. May be repeated.");
}

}  // namespace

cli::Value store_name(std::string& target) {
  return {.placeholder = "FOLDER|s3://BUCKET/PREFIX",
          .parse =
              [&target](const std::string& text) {
                outer::check_store_name(text);
                target = text;
              },
          .show = [&target] { return target; },
          .is_path = true,
          .is_store = true};
}

TrainFlags::TrainFlags(cli::Flags& all) : flags(all) {
  data.add_to(flags, settings.valid_every);
  add_model_flags(flags, settings);
  add_optimizer_flags(flags, settings);
  add_length_flags(flags, settings);
  add_exchange_flags(flags, settings.exchange);
  add_hardware_flags(flags, settings.hardware);
  add_output_flags(flags, settings);
  flags.mutually_exclusive("steps", "epochs");
}

}  // namespace lockstep
