#include "src/monitor/summary.h"

#include <cmath>

#include "src/job/terminal.h"

namespace lockstep {

Json summary_of(const Outcome& outcome, const SavedRun& run, const MetricsLog& metrics) {
  const TrainState& state = run.state;
  Json summary{{"status", outcome.status},
               {"steps", state.step},
               {"epochs", state.epochs_done},
               {"skipped_steps", state.skipped},
               {"stopped_early", outcome.stopped_early},
               {"ranks", run.plan.ranks()},
               {"shards", run.plan.shards()},
               {"codec", run.setting("codec")},
               {"allreduce", name_in(kAlgorithms, run.plan.compressed.algorithm)},
               {"device", run.origin.device},
               {"weights_digest", outcome.weights_digest ? Json(*outcome.weights_digest) : Json()},
               {"step_ms_median", metrics.median_step_ms()},
               {"bytes_sent_per_step", std::llround(outcome.bytes_per_step)},
               {"flops_per_step", std::llround(outcome.flops_per_step)},
               {"seconds", metrics.seconds()},
               {"valid", outcome.valid ? outcome.valid->to_detailed_json() : Json()}};
  if (state.best_step > 0) summary["best"] = {{"step", state.best_step}, {"loss", state.best_loss}};
  if (!run.site.run.empty())
    summary.update({{"site", cli::parse_whole(run.setting("site"), 0)},
                    {"rounds", run.site.round},
                    {"sites", attendance_json(run.site)}});
  return summary;
}

Json with_failure(Json summary, const Failure& failure, const std::vector<std::string>& hosts) {
  summary.update({{"status", "failed"},
                  {"error", failure.message},
                  {"failure", failure.is_lost_rank ? "lost_rank" : "error"}});
  for (const int rank : failure.lost_ranks)
    summary["lost"].push_back({{"rank", rank}, {"host", hosts[rank]}});
  return summary;
}

Json read_summary(const io::Path& folder) {
  try {
    Json summary = read_run_file(folder / "summary.json");
    if (summary.is_object()) return summary;
  } catch (const std::exception&) {  // It is about to be replaced.
  }
  return Json::object();
}

void write_summary(const io::Path& folder, const Json& summary, const io::Check& last_check) {
  last_check();  // Not even a temporary file may appear in the folder of another job.
  io::replace_file(folder / "summary.json",
                   summary.dump(2, ' ', false, Json::error_handler_t::replace) + "\n", last_check);
}

void print_outcome(const Outcome& outcome, const SavedRun& run, const io::Path& best) {
  const TrainState& state = run.state;
  print_out("{} at step {}{}\n", outcome.status, state.step,
            outcome.stopped_early ? ": out of patience"
            : outcome.stall.empty()
                ? ""
                : ": " + outcome.stall + " The same command goes on from here.");
  for (size_t number = 0; number < run.site.sites.size() && run.site.round > 0; ++number) {
    const Attendance& site = run.site.sites[number];
    print_out(
        "site {} took part in {} of {}, with {}{}\n", number, with_commas(site.rounds),
        count_of(run.site.round, "round"), count_of(site.samples, "sample"),
        site.absences.empty() ? "" : "; " + with_commas(site.samples_left_out) + " were left out");
  }
  if (outcome.valid) print_out("valid  {}\n", outcome.valid->describe());
  if (outcome.step_of_best > 0)
    print_out("best   {} has {}\n", best.string(),
              state.best_step == 0 ? "the last weights, since none were validated"
                                   : fmt::format("step {}{}", outcome.step_of_best,
                                                 outcome.step_of_best == state.best_step
                                                     ? ", with the lowest validation loss: " +
                                                           format_score(state.best_loss)
                                                     : ""));
  if (outcome.test)
    print_out("test   {}  ({})\n", outcome.test->describe(), best.filename().string());
  print_out("weights_digest {}\n", outcome.weights_digest.value_or(""));
}

}  // namespace lockstep
