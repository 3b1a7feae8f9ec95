#include "src/checkpoint/saved_run.h"

#include "src/checkpoint/saved_json.h"
#include "src/checkpoint/worker_parts.h"

namespace lockstep {
namespace {

constexpr std::array<Named<Index TrainState::*>, 8> kCounters{{
    {"step", &TrainState::step},
    {"epochs_done", &TrainState::epochs_done},
    {"offset", &TrainState::offset},
    {"updates", &TrainState::updates},
    {"skipped", &TrainState::skipped},
    {"skipped_in_a_row", &TrainState::skipped_in_a_row},
    {"best_step", &TrainState::best_step},
    {"validations_since_best", &TrainState::validations_since_best},
}};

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

SavedRun parse_run(const io::Checkpoint& checkpoint, SavedRun run) {
  const Json data = json_in(checkpoint, "data");
  data.at("digests").get_to(run.digests);
  run.train_samples = count_in(data.at("train_samples"), 1);

  const Json position = json_in(checkpoint, "position");
  for (const auto& [name, counter] : kCounters)
    run.state.*counter = count_in(position.at(std::string(name)), 0);
  position.at("best_loss").get_to(run.state.best_loss);
  run.state.has_final_average = position.value("has_final_average", false);
  run.state.loss_scale = {
      count_in(position.at("loss_scale_exponent"), 0, LossScale::kLargestExponent),
      count_in(position.at("loss_scale_calm_steps"), 0)};

  const Json origin = json_in(checkpoint, "origin");
  run.origin = {origin.at("version"), origin.at("build"), origin.at("device"),
                origin.value("plain_ops", std::vector<std::string>())};
  origin.at("node_of_rank").get_to(run.plan.topology.node_of);
  if (run.plan.ranks() == 0) refuse("it lists no ranks.");
  run.plan.compressed = method_in(origin.at("coded"));
  run.plan.fp32 = method_in(origin.at("exact"));
  for (const Json& part :
       checkpoint.texts.contains("workers") ? json_in(checkpoint, "workers") : Json()) {
    if (!std::ranges::all_of(run.part_digests.emplace_back(part.at("digest")), isxdigit))
      refuse("the digest of a worker's part is not a number.");
  }
  return run;
}

}  // namespace

void SavedRun::write_to(io::Checkpoint& checkpoint) const {
  SavedModel::write_to(checkpoint);
  Json data = json_in(checkpoint, "data");
  data.update({{"digests", digests}, {"train_samples", train_samples}});
  put_json(checkpoint, "data", data);
  Json counters{{"best_loss", state.best_loss},
                {"loss_scale_exponent", state.loss_scale.exponent},
                {"loss_scale_calm_steps", state.loss_scale.calm_steps}};
  for (const auto& [name, counter] : kCounters) counters[std::string(name)] = state.*counter;
  if (state.has_final_average) counters["has_final_average"] = true;
  put_json(checkpoint, "position", counters);
  put_json(checkpoint, "origin",
           {{"version", origin.version},
            {"build", origin.build},
            {"device", origin.device},
            {"plain_ops", origin.plain_ops},
            {"node_of_rank", plan.topology.node_of},
            {"coded", method_json(plan.compressed)},
            {"exact", method_json(plan.fp32)}});
  Json parts;
  for (const std::string& digest : part_digests)
    parts.push_back({{"file", part_name(state.step, static_cast<int>(parts.size()), digest)},
                     {"digest", digest}});
  if (!parts.empty()) put_json(checkpoint, "workers", parts);
}

SavedRun SavedRun::read_from(const io::Checkpoint& checkpoint) {
  SavedRun run{SavedModel::read_from(checkpoint)};
  if (checkpoint.kind != "training")
    refuse("{} holds a model, but no run to resume. Start from it with --init.", checkpoint.name);
  return unless_damaged(checkpoint, [&] { return parse_run(checkpoint, std::move(run)); });
}

}  // namespace lockstep
