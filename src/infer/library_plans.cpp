#include "src/infer/library_plans.h"

#include "src/checkpoint/saved_json.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

using Faults = std::map<std::string, std::string>;  // By the name of the op.

// Those that any rank found. Unless all found it, a fault names the first that did.
Faults faults_of_all(const Job& job, const Faults& mine) {
  std::vector<Faults> of_ranks;
  for (const std::string& text :
       job.all_gather(Json(mine).dump(-1, ' ', false, Json::error_handler_t::replace)))
    of_ranks.push_back(Json::parse(text).get<Faults>());
  Faults all;
  for (int rank = 0; rank < job.size(); ++rank) {
    for (const auto& entry : of_ranks[rank]) {
      if (all.contains(entry.first)) continue;
      const bool everywhere = std::ranges::all_of(
          of_ranks, [&](const Faults& other) { return other.contains(entry.first); });
      all[entry.first] =
          everywhere ? entry.second : fmt::format("on {}, {}", rank_name(job, rank), entry.second);
    }
  }
  return all;
}

}  // namespace

PlanChoice choose_plans(const Job& job, Device& device, std::span<const Op> ops,
                        const std::vector<std::string>& kept_plain) {
  if (device.is_host()) return {};
  const std::vector<PlanCheck> checks =
      get_and_share_errors(job, [&] { return device.adopt_plans(ops); });
  Faults mine;
  for (const PlanCheck& check : checks) {
    if (!check.fault.empty()) {
      mine[check.name] = check.fault;
    } else if (std::ranges::count(kept_plain, check.name) > 0) {
      mine[check.name] = "the run took it before, and keeps its bits.";
    }
  }
  PlanChoice choice;
  std::map<std::string, std::vector<std::string>> names_by_fault;
  for (const auto& [name, fault] : faults_of_all(job, mine)) {
    device.drop_plan(name);
    choice.plain.push_back(name);
    names_by_fault[fault].push_back(name);
  }
  for (const auto& [fault, names] : names_by_fault) {
    choice.notes.push_back(
        fmt::format("taking the slower fallback path for {}: {} The first is the {}.",
                    count_of(std::ssize(names), "op"), fault, names.front()));
  }
  return choice;
}

}  // namespace lockstep
