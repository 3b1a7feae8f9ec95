#include "src/monitor/starts.h"

#include "src/monitor/run_files.h"

namespace lockstep {

StartsLog::StartsLog(io::Path path, const SavedRun& run, std::vector<std::string> hosts,
                     double bytes_saved, const Recalled& flags, const io::Check& may_write)
    : path_(std::move(path)) {
  Json starts = Json::array();
  try {
    for (const Json& start : read_run_file(path_)) {
      if (start.at("first_step") < run.state.step) starts.push_back(start);
    }
  } catch (const std::exception&) {  // A run can do without it.
    io::replace_with_link(path_.string() + ".damaged", path_, may_write);
  }
  // The oldest go, so that the file stays within the limits of its readers.
  while (std::ssize(starts.dump(1)) > kLargestRunFile / 2)
    starts.erase(starts.begin(), starts.begin() + (std::ssize(starts) + 1) / 2);
  starts.push_back({{"first_step", run.state.step},
                    {"version", run.origin.version},
                    {"device", run.origin.device},
                    {"hosts", std::move(hosts)},
                    {"allreduce", name_in(kAlgorithms, run.plan.compressed.algorithm)},
                    {"bytes_saved_per_step", bytes_saved},
                    {"settings", run.settings},
                    {"flags", flags.local},
                    {"pending_flags", flags.pending}});
  starts_ = starts.dump(-1, ' ', false, Json::error_handler_t::replace);
}

StartsLog::Recalled StartsLog::last_flags(const io::Path& path) {
  try {
    const Json starts = read_run_file(path);
    const Json& last = starts.at(starts.size() - 1);
    return {last.at("flags").get<Flags>(), last.value("pending_flags", Flags())};
  } catch (const Json::exception&) {
    return {};
  }
}

void StartsLog::write_pending(const io::Check& last_check) const {
  Json starts = Json::parse(starts_);
  starts.back()["last_step"] = starts.back()["first_step"];
  for (const auto& [name, part] : kStepParts)
    starts.back()["seconds"][std::string(name)] =
        std::vector<double>(starts.back()["hosts"].size());
  io::replace_file(path_, starts.dump(1) + "\n", last_check);
}

void StartsLog::write(Index last_step, const std::vector<StepTimes>& times,
                      const io::Check& last_check) const {
  Json starts = Json::parse(starts_);
  starts.back().erase("pending_flags");
  starts.back()["last_step"] = last_step;
  for (const auto& [name, part] : kStepParts) {
    for (const StepTimes& of_rank : times)
      starts.back()["seconds"][std::string(name)].push_back(of_rank.*part);
  }
  io::replace_file(path_, starts.dump(1) + "\n", last_check);
}

}  // namespace lockstep
