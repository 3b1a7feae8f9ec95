#include "src/training/saved_run.h"

#include <nlohmann/json.hpp>

#include "src/training/train_data.h"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array<Named<Index Position::*>, 8> kCounters{{
    {"step", &Position::step},
    {"epochs_done", &Position::epochs_done},
    {"offset", &Position::offset},
    {"updates", &Position::updates},
    {"skipped", &Position::skipped},
    {"skipped_in_a_row", &Position::skipped_in_a_row},
    {"best_step", &Position::best_step},
    {"validations_since_best", &Position::validations_since_best},
}};

Index count_in(const Json& value, Index least, Index most = cli::kLargestCount) {
  return cli::parse_whole(value.dump(), least, most);
}

Json method_json(const Method& method) {
  return {{"allreduce", name_in(kAlgorithms, method.algorithm)},
          {"codec", name_in(kCodecs, method.codec)},
          {"fixed_shards", method.fixed_shards}};
}

Method method_in(const Json& json) {
  return {value_in(kAlgorithms, json.at("allreduce").get<std::string>()),
          value_in(kCodecs, json.at("codec").get<std::string>()),
          static_cast<int>(count_in(json.at("fixed_shards"), 0, Index{1} << 24))};
}

SavedRun parse_run(const io::Checkpoint& checkpoint) {
  const auto part = [&](const std::string& name) {
    if (!checkpoint.texts.contains(name)) refuse("it has no /{}.", name);
    return Json::parse(checkpoint.texts.at(name));
  };
  SavedRun run;
  part("settings").get_to(run.settings);
  if (!run.settings.contains("model") || !run.settings.contains("loss") ||
      !run.settings.contains("precision"))
    refuse("its settings lack the model.");

  const Json data = part("data");
  data.at("digests").get_to(run.digests);
  run.task = {value_in(kLosses, run.settings.at("loss")), {}, count_in(data.at("outputs"), 1)};
  for (const Json& extent : data.at("input_shape")) run.task.input.push_back(count_in(extent, 1));
  if (run.task.input.empty()) refuse("its input has no shape.");
  run.train_samples = count_in(data.at("train_samples"), 1);
  if (checkpoint.texts.contains("vocabulary")) {
    const Json vocabulary = part("vocabulary");
    run.task.vocabulary = std::make_shared<Vocabulary>(
        value_in(kTokenKinds, vocabulary.at("tokens").get<std::string>()), vocabulary.at("words"),
        vocabulary.at("counts"));
    if (run.task.vocabulary->size() != run.task.outputs)
      refuse("its vocabulary does not fit its data.");
  }
  const Shape output = run.model().output_shape();
  run.task.streams = run.task.vocabulary && output.size() > 1;
  if ((run.task.vocabulary ? output.back() : size_of(output)) !=
      (is_tree(run.task.loss) ? 1 : run.task.outputs))
    refuse("its model does not fit its data.");
  run.evaluation_block = count_in(data.at("evaluation_block"), 1);

  const Json position = part("position");
  for (const auto& [name, counter] : kCounters)
    run.position.*counter = count_in(position.at(std::string(name)), 0);
  position.at("best_loss").get_to(run.position.best_loss);
  run.position.loss_scale = {
      count_in(position.at("loss_scale_exponent"), 0, LossScale::kLargestExponent),
      count_in(position.at("loss_scale_calm_steps"), 0)};

  const Json origin = part("origin");
  run.origin = {origin.at("version"), origin.at("build"), origin.at("device")};
  origin.at("node_of_rank").get_to(run.plan.topology.node_of);
  if (run.plan.ranks() == 0) refuse("it lists no ranks.");
  run.plan.coded = method_in(origin.at("coded"));
  run.plan.exact = method_in(origin.at("exact"));
  return run;
}

}  // namespace

Model SavedRun::model() const {
  Model model = model_for(settings.at("model"), task);
  model.set_precision(value_in(kPrecisions, settings.at("precision")));
  return model;
}

void SavedRun::write_to(io::Checkpoint& checkpoint) const {
  const auto put = [&](const std::string& name, const Json& json) {
    checkpoint.texts[name] = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  put("settings", settings);
  put("data", {{"digests", digests},
               {"input_shape", task.input},
               {"outputs", task.outputs},
               {"train_samples", train_samples},
               {"evaluation_block", evaluation_block}});
  if (const auto& vocabulary = task.vocabulary) {
    put("vocabulary", {{"tokens", name_in(kTokenKinds, vocabulary->kind())},
                       {"words", vocabulary->words()},
                       {"counts", vocabulary->counts()}});
  }
  Json counters{{"best_loss", position.best_loss},
                {"loss_scale_exponent", position.loss_scale.exponent},
                {"loss_scale_calm_steps", position.loss_scale.calm_steps}};
  for (const auto& [name, counter] : kCounters) counters[std::string(name)] = position.*counter;
  put("position", counters);
  put("origin", {{"version", origin.version},
                 {"build", origin.build},
                 {"device", origin.device},
                 {"node_of_rank", plan.topology.node_of},
                 {"coded", method_json(plan.coded)},
                 {"exact", method_json(plan.exact)}});
}

SavedRun SavedRun::read_from(const io::Checkpoint& checkpoint) {
  if (checkpoint.kind != "training") {
    refuse(R"({} is damaged, or from a newer Lockstep: its kind is "{}".)", checkpoint.name,
           printable(checkpoint.kind));
  }
  try {
    return parse_run(checkpoint);
  } catch (const Json::exception& error) {
    refuse("{} is damaged: {}", checkpoint.name, printable(error.what()));
  } catch (const Error& error) {
    refuse("{} is damaged: {}", checkpoint.name, error.what());
  }
}

std::map<std::string, std::string> defining_settings(const cli::Flags& flags) {
  std::map<std::string, std::string> settings;
  for (const cli::Flag& flag : flags.all()) {
    if (flag.role == cli::Role::kDefines) settings[flag.name] = flag.value.show();
  }
  return settings;
}

}  // namespace lockstep
