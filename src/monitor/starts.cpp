#include "src/monitor/starts.h"

#include <fstream>

#include "src/checkpoint/saved_json.h"

namespace lockstep {

StartsLog::StartsLog(io::Path path, const SavedRun& run, std::vector<std::string> hosts,
                     double bytes_saved, const Flags& local)
    : path_(std::move(path)) {
  Json starts = Json::array();
  for (const Json& start : Json::parse(std::ifstream(path_), nullptr, false)) {
    if (start.contains("first_step") && start["first_step"] < run.state.step)
      starts.push_back(start);
  }
  starts.push_back({{"first_step", run.state.step},
                    {"version", run.origin.version},
                    {"device", run.origin.device},
                    {"hosts", std::move(hosts)},
                    {"allreduce", name_in(kAlgorithms, run.plan.compressed.algorithm)},
                    {"bytes_saved_per_step", bytes_saved},
                    {"settings", run.settings},
                    {"flags", local}});
  starts_ = starts.dump(-1, ' ', false, Json::error_handler_t::replace);
}

StartsLog::Flags StartsLog::last_flags(const io::Path& path) {
  try {
    const Json starts = parse_json(io::Mapping::of_file(path).text());
    return starts.at(starts.size() - 1).at("flags").get<Flags>();
  } catch (const std::exception&) {
    return {};
  }
}

void StartsLog::write(Index last_step, const std::vector<StepTimes>& times,
                      const io::Check& last_check) const {
  Json starts = Json::parse(starts_);
  starts.back()["last_step"] = last_step;
  for (const auto& [name, part] : kStepParts) {
    for (const StepTimes& of_rank : times)
      starts.back()["seconds"][std::string(name)].push_back(of_rank.*part);
  }
  io::replace_file(path_, starts.dump(1) + "\n", last_check);
}

}  // namespace lockstep
