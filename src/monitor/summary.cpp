#include "src/monitor/summary.h"

#include <cmath>
#include <fstream>

#include "src/checkpoint/saved_json.h"

namespace lockstep {
namespace {

Json summary_of(const Outcome& outcome, const SavedRun& run, const MetricsLog& metrics) {
  const TrainState& state = run.state;
  Json summary{
      {"status", outcome.status},
      {"steps", state.step},
      {"epochs", state.epochs_done},
      {"skipped_steps", state.skipped},
      {"stopped_early", outcome.stopped_early},
      {"ranks", run.plan.ranks()},
      {"shards", run.plan.shards()},
      {"codec", name_in(kCodecs, run.plan.compressed.codec)},
      {"allreduce", name_in(kAlgorithms, run.plan.compressed.algorithm)},
      {"device", run.origin.device},
      {"weights_digest", outcome.weights_digest},
      {"step_ms_median", metrics.median_step_ms()},
      {"bytes_sent_per_step", outcome.bytes_per_step.value_or(metrics.bytes_sent_per_step())},
      {"flops_per_step", std::llround(outcome.flops_per_step)},
      {"seconds", metrics.seconds()},
      {"valid", outcome.valid ? outcome.valid->to_detailed_json() : Json()}};
  if (state.best_step > 0) summary["best"] = {{"step", state.best_step}, {"loss", state.best_loss}};
  return summary;
}

void replace_summary(const io::Path& path, const Json& summary) {
  io::replace_file(path, summary.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace

void write_summary(const io::Path& path, const Outcome& outcome, const SavedRun& run,
                   const MetricsLog& metrics, bool took_steps) {
  Json summary = summary_of(outcome, run, metrics);
  if (!took_steps) {
    const Json earlier = Json::parse(std::ifstream(path), nullptr, false);
    const auto agrees = [&](const char* key) {
      return earlier.contains(key) && earlier[key] == summary[key];
    };
    if (agrees("weights_digest") && agrees("steps") && agrees("status")) summary.update(earlier);
  }
  if (outcome.test) summary["test"] = outcome.test->to_detailed_json();
  replace_summary(path, summary);
}

std::function<void(const Failure&)> prepare_failure_summary(io::Path path, double flops_per_step,
                                                            const SavedRun& run,
                                                            const MetricsLog& metrics,
                                                            std::vector<std::string> hosts) {
  const Json figures =
      summary_of({.status = "failed", .flops_per_step = flops_per_step}, run, metrics);
  return [figures, file = std::move(path), host_of = std::move(hosts)](const Failure& failure) {
    Json summary = figures;
    summary.update({{"weights_digest", nullptr},
                    {"error", failure.message},
                    {"failure", failure.is_lost_rank ? "lost_rank" : "error"}});
    for (const int rank : failure.lost_ranks)
      summary["lost"].push_back({{"rank", rank}, {"host", host_of[rank]}});
    replace_summary(file, summary);
  };
}

void print_outcome(const Outcome& outcome, Index steps) {
  fmt::print("{} at step {}{}\n", outcome.status, steps,
             outcome.stopped_early ? ": out of patience" : "");
  if (outcome.valid) fmt::print("valid  {}\n", outcome.valid->describe());
  if (outcome.test) fmt::print("test   {}\n", outcome.test->describe());
  fmt::print("weights_digest {}\n", outcome.weights_digest);
}

}  // namespace lockstep
