#include "src/supervise/supervisor.h"

#include <sstream>

#include "ops/base/ticker.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/run_folder.h"
#include "src/job/terminal.h"
#include "src/monitor/summary.h"
#include "src/supervise/launch.h"
#include "src/train/flags.h"

namespace lockstep::supervise {
namespace {

constexpr Index kAnyRanks = std::numeric_limits<Index>::max();

Words command_for(const Cluster& cluster, const Words& hosts, Index most_ranks,
                  const Policy& policy, const Words& command) {
  Words words = cluster.launcher(hosts, most_ranks);
  for (const Words& more : {{policy.program, command.front()},
                            cluster.default_flags(),
                            Words(command.begin() + 1, command.end())})
    words.insert(words.end(), more.begin(), more.end());
  return words;
}

std::optional<SavedRun> run_in(const io::Path& checkpoint) {
  try {
    const io::Checkpoint index = open_checkpoint(checkpoint, io::ReadMode::kIndex);
    SavedRun run;
    json_in(index, "settings").get_to(run.settings);
    run.state.step = json_in(index, "position").at("step");
    return run;
  } catch (const std::exception&) {  // It is missing, or damaged, of which the ranks will tell.
    return {};
  }
}

bool lost_a_rank(const Ending& ending) {
  if (ending.summary.contains("failure")) return ending.summary["failure"] == "lost_rank";
  // 126 and 127 say that a program could not be started.
  constexpr std::array kOrderlyStatuses{0, 2, 75, 126, 127};
  return std::ranges::count(kOrderlyStatuses, ending.status) == 0 &&
         ending.message != Ending::Message::kOtherError;
}

class Supervisor {
 public:
  Supervisor(const Cluster& cluster, const Policy& policy, const Words& flags)
      : cluster_(cluster), policy_(policy) {
    cli::Flags parser;
    const TrainFlags bound(parser);
    parser.parse(flags);
    const TrainSettings& settings = bound.settings;
    const std::string job =
        environment(policy.takes_seed_from_array ? "SLURM_ARRAY_JOB_ID" : "SLURM_JOB_ID");
    out_ = settings.output.folder.empty() && !job.empty() ? io::Path("runs/job-" + job)
                                                          : settings.output.folder;
    if (out_.empty()) refuse("--out is needed.");
    command_.insert(command_.end(), flags.begin(), flags.end());
    if (policy.takes_seed_from_array) {
      const std::string seed = environment("SLURM_ARRAY_TASK_ID");
      if (seed.empty()) refuse("--array-seeds needs a job array. Give sbatch --array.");
      out_ /= "seed-" + seed;
      command_.insert(command_.end(), {"--seed", seed});
    }
    command_.insert(command_.end(), {"--out", out_});
    heartbeat_timeout_ = settings.hardware.heartbeat_timeout;
    timeout_ = settings.hardware.timeout;
    // A run cannot have more ranks than --shards, which a resumed one may leave to its checkpoint.
    const std::optional<SavedRun> saved =
        run_in(exists(settings.from) ? settings.from : out_ / kLatest);
    if (settings.exchange.shards > 0) {
      most_ranks_ = settings.exchange.shards;
    } else if (saved && !saved->setting("shards").empty()) {
      most_ranks_ = cli::parse_whole(saved->setting("shards"), 1);
    }
  }

  int run() {
    Json summary;
    bool failed_at_signal = false;
    for (Words hosts = cluster_.first_hosts(); !was_signalled() && has_enough(hosts);
         hosts = cluster_.those_that_answer(cluster_.all_hosts)) {
      if (restarts_ > 0)
        print_err("A rank was lost. Starting again on {} of {}: {}\n", hosts.size(),
                  count_of(std::ssize(cluster_.all_hosts), "node"), join(hosts, " "));
      const Ending ending = launch(hosts);
      const bool is_lost = lost_a_rank(ending);
      failed_at_signal = was_signalled();
      const bool is_cancelled = is_lost && cluster_.is_cancelled(failed_at_signal);
      const bool restarts = is_lost && !is_cancelled && may_restart();
      summary = failure_of(ending, is_lost);
      if (restarts || is_cancelled) {
        write_status(summary, restarts ? "running" : "cancelled");
      } else if (ending.summary.value("status", "") != "failed") {
        write(summary);
      }
      if (ending.status == static_cast<int>(ExitStatus::kStopped)) cluster_.requeue();
      if (!restarts) return is_lost ? 1 : ending.status;
      setenv("LOCKSTEP_RESTARTS", std::to_string(++restarts_).c_str(), 1);
    }
    const bool is_stopped = was_signalled() && !failed_at_signal;
    if (is_stopped)
      print_err("Stopped before the next launch. The same command resumes the run.\n");
    is_stopped ? write_status(summary, "stopped") : write(summary);
    cluster_.requeue();
    return static_cast<int>(is_stopped ? ExitStatus::kStopped : ExitStatus::kFailed);
  }

 private:
  bool has_enough(const Words& hosts) const {
    const Index all = std::ssize(cluster_.all_hosts);
    const Index fewest =
        policy_.min_nodes > 0 ? std::min(policy_.min_nodes, all) : ceil_div(all, 2);
    if (std::ssize(hosts) >= fewest) return true;
    print_err(
        "Only {} of {} answer, and the run needs {}. The same command resumes it once they "
        "are back.\n",
        hosts.size(), count_of(all, "node"), fewest);
    return false;
  }

  Ending launch(const Words& hosts) const {
    const std::unique_ptr<Process> deputies = cluster_.start_deputies(hosts, policy_.program);
    const Ticker signs_of_life(5, [&] {
      if (deputies) deputies->write("\n");
    });
    return run_launcher(cluster_, {command_for(cluster_, hosts, most_ranks_, policy_, command_),
                                   hosts.front(), out_, heartbeat_timeout_, timeout_});
  }

  // The summary of a launch that has failed, even if rank 0 could not write it. Otherwise null.
  Json failure_of(const Ending& ending, bool is_lost) const {
    // If the launch wrote none, it changed nothing, and the summary of an orderly end still holds.
    Json summary = ending.summary.empty() && is_lost ? read_summary(out_) : ending.summary;
    if (summary.empty() && is_lost && !exists(out_ / "summary.json") && exists(out_))
      summary = {{"status", "running"}, {"weights_digest", nullptr}};
    if (summary["status"] == "running") {
      summary["steps"] = saved_step();  // Rank 0 may have died between a save and its summary.
      return with_failure(summary, {"the job ended without a word from rank 0.", is_lost});
    }
    return summary["status"] == "failed" ? summary : Json();
  }

  void write_status(Json summary, const char* status) const {
    if (summary.is_null()) return;
    for (const char* key : {"error", "failure", "lost"}) summary.erase(key);
    summary["status"] = status;
    write(summary);
  }

  void write(const Json& summary) const {
    if (summary.is_null()) return;
    // Rank 0 may take a moment to die. If the folder stays taken, another job has it.
    for (int tries = 0; tries < 10; ++tries, sleep_seconds(0.2)) {
      try {
        const io::Lease lease(out_);
        return write_summary(out_, summary, [&] { lease.check(); });
      } catch (const Error&) {
      }
    }
  }

  Index saved_step() const { return run_in(out_ / kLatest).value_or(SavedRun()).state.step; }

  // Counts the restarts since the last new checkpoint, in a file, since a requeued job forgets.
  bool may_restart() const {
    const io::Path path = out_ / "restarts";
    const std::string place = fmt::format("at-{}", saved_step());
    std::string counted_at;
    Index count = 0;
    std::istringstream(io::start_of(path, 100)) >> counted_at >> count;
    if (counted_at != place) count = 0;
    if (count >= policy_.max_restarts) {
      print_err("Giving up: {} in a row have saved no new checkpoint.\n",
                count_of(count, "restart"));
      std::filesystem::remove(path);
      return false;
    }
    io::make_folder(out_);
    io::replace_file(path, fmt::format("{} {}\n", place, count + 1));
    return true;
  }

  const Cluster& cluster_;
  const Policy& policy_;
  Words command_{"train"};
  io::Path out_;
  Index most_ranks_ = kAnyRanks;
  double heartbeat_timeout_ = 0;
  double timeout_ = 0;
  int restarts_ = 0;
};

}  // namespace

int supervise_training(const Cluster& cluster, const Policy& policy, const Words& flags) {
  return Supervisor(cluster, policy, flags).run();
}

int supervise_command(const Cluster& cluster, const Policy& policy, const Words& command) {
  return run_launcher(cluster,
                      {command_for(cluster, cluster.all_hosts, kAnyRanks, policy, command)})
      .status;
}

}  // namespace lockstep::supervise
