#include "src/checkpoint/saved_run.h"

#include "src/checkpoint/saved_json.h"

namespace lockstep {
namespace {

constexpr std::array<Named<Index TrainState::*>, 5> kCounters{{
    {"step", &TrainState::step},
    {"epochs_done", &TrainState::epochs_done},
    {"offset", &TrainState::offset},
    {"best_step", &TrainState::best_step},
    {"validations_since_best", &TrainState::validations_since_best},
}};

Json counters_json(const StepCounters& counters) {
  return {{"updates", counters.updates},
          {"skipped", counters.skipped},
          {"skipped_in_a_row", counters.skipped_in_a_row},
          {"loss_scale_exponent", counters.loss_scale.exponent},
          {"loss_scale_calm_steps", counters.loss_scale.calm_steps}};
}

StepCounters counters_in(const Json& json) {
  const auto count = [&](const char* name) { return count_in(json.at(name), 0); };
  return {count("updates"),
          count("skipped"),
          count("skipped_in_a_row"),
          {count_in(json.at("loss_scale_exponent"), 0, LossScale::kLargestExponent),
           count("loss_scale_calm_steps")}};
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

SiteState site_in(const Json& json) {
  SiteState site{json.at("run"), count_in(json.at("round"), 0), json.at("is_open")};
  for (const Json& one : json.at("sites")) {
    Attendance& own = site.sites.emplace_back(Attendance{count_in(one.at("rounds"), 0),
                                                         count_in(one.at("samples"), 0),
                                                         count_in(one.at("samples_left_out"), 0)});
    for (const Json& rounds : one.at("absent_in"))
      own.absences.push_back({count_in(rounds.at(0), 1), count_in(rounds.at(1), 1) + 1});
  }
  return site;
}

SavedRun parse_run(const io::Checkpoint& checkpoint, SavedRun run) {
  const Json data = json_in(checkpoint, "data");
  data.at("digests").get_to(run.digests);
  run.train_samples = count_in(data.at("train_samples"), 1);

  const Json position = json_in(checkpoint, "position");
  run.state = {counters_in(position)};
  for (const auto& [name, counter] : kCounters)
    run.state.*counter = count_in(position.at(std::string(name)), 0);
  position.at("best_loss").get_to(run.state.best_loss);
  run.state.has_final_average = position.value("has_final_average", false);
  run.state.owes_validation = position.value("owes_validation", false);

  if (position.contains("site")) run.site = site_in(position["site"]);

  const Json origin = json_in(checkpoint, "origin");
  run.origin = {origin.at("version"), origin.at("build"), origin.at("device"),
                origin.value("plain_ops", std::vector<std::string>())};
  run.config_keys = origin.value("config_keys", run.config_keys);
  origin.at("node_of_rank").get_to(run.plan.topology.node_of);
  if (run.plan.ranks() == 0) refuse("it lists no ranks.");
  run.plan.compressed = method_in(origin.at("coded"));
  run.plan.fp32 = method_in(origin.at("exact"));
  return run;
}

}  // namespace

std::vector<WorkerPart> worker_parts_of(const io::Checkpoint& checkpoint) {
  return unless_damaged(checkpoint, [&] {
    std::vector<WorkerPart> parts;
    for (const Json& part :
         checkpoint.texts.contains("workers") ? json_in(checkpoint, "workers") : Json()) {
      parts.push_back({{part.at("file"), part.at("digest")},
                       static_cast<int>(count_in(part.at("worker"), 0, Index{1} << 24))});
      io::check_part_name(parts.back().file);
    }
    return parts;
  });
}

void put_position(io::Checkpoint& part, const WorkerPosition& position) {
  Json json = counters_json(position);
  json["merges_at"] = position.merges_at;
  json["samples"] = position.samples;
  json["sent_samples"] = position.sent_samples;
  put_json(part, "position", json);
}

WorkerPosition position_in(const io::Checkpoint& part) {
  return unless_damaged(part, [&] {
    const Json json = json_in(part, "position");
    return WorkerPosition{counters_in(json), count_in(json.at("merges_at"), 0), true,
                          count_in(json.value("samples", Json(0)), 0),
                          count_in(json.value("sent_samples", Json(0)), 0)};
  });
}

Json attendance_json(const SiteState& site) {
  Json sites = Json::array();
  for (const Attendance& own : site.sites) {
    Json absences = Json::array();
    for (const Range rounds : own.absences) absences.push_back({rounds.begin, rounds.end - 1});
    sites.push_back({{"site", sites.size()},
                     {"rounds", own.rounds},
                     {"samples", own.samples},
                     {"samples_left_out", own.samples_left_out},
                     {"absent_in", absences}});
  }
  return sites;
}

void SavedRun::write_to(io::Checkpoint& checkpoint) const {
  SavedModel::write_to(checkpoint);
  Json data = json_in(checkpoint, "data");
  data.update({{"digests", digests}, {"train_samples", train_samples}});
  put_json(checkpoint, "data", data);
  Json counters = counters_json(state);
  counters["best_loss"] = state.best_loss;
  for (const auto& [name, counter] : kCounters) counters[std::string(name)] = state.*counter;
  if (state.has_final_average) counters["has_final_average"] = true;
  if (state.owes_validation) counters["owes_validation"] = true;
  if (!site.run.empty())
    counters["site"] = {{"run", site.run},
                        {"round", site.round},
                        {"is_open", site.is_open},
                        {"sites", attendance_json(site)}};
  put_json(checkpoint, "position", counters);
  put_json(checkpoint, "origin",
           {{"version", origin.version},
            {"build", origin.build},
            {"device", origin.device},
            {"plain_ops", origin.plain_ops},
            {"config_keys", config_keys},
            {"node_of_rank", plan.topology.node_of},
            {"coded", method_json(plan.compressed)},
            {"exact", method_json(plan.fp32)}});
  Json parts;
  for (const WorkerPart& part : worker_parts)
    parts.push_back({{"worker", part.worker}, {"file", part.file}, {"digest", part.digest}});
  if (!parts.empty()) put_json(checkpoint, "workers", parts);
}

SavedRun SavedRun::read_from(const io::Checkpoint& checkpoint) {
  SavedRun run{SavedModel::read_from(checkpoint)};
  if (checkpoint.kind != "training")
    refuse("{} holds a model, but no run to resume. Start from it with --init.", checkpoint.name);
  run.worker_parts = worker_parts_of(checkpoint);
  return unless_damaged(checkpoint, [&] { return parse_run(checkpoint, std::move(run)); });
}

}  // namespace lockstep
