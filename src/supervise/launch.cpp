#include "src/supervise/launch.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>

#include "ops/base/clock.h"
#include "src/job/terminal.h"
#include "src/monitor/summary.h"

namespace lockstep::supervise {
namespace {

std::atomic<bool> stop_signalled = false;
std::atomic<pid_t> running_launcher = -1;

// Changes whenever the file does. Opening it makes NFS ask the server.
std::string version_of(const io::Path& path) {
  const io::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (fstat(file.get(), &status) != 0) return "";
  return fmt::format("{} {} {}", status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

// All its times count its own looks, one a second, so that a suspension does not count.
class LaunchWatch {
 public:
  LaunchWatch(const Cluster& cluster, const Launch& launch) : cluster_(cluster), launch_(launch) {}

  void hear(std::string_view text) {
    std::fwrite(text.data(), 1, text.size(), stderr);
    for (const char letter : text) {
      constexpr size_t kLongestLine = 4096;
      if (letter == '\n') {
        take_line(std::exchange(line_, ""));
      } else if (line_.size() < kLongestLine) {
        line_ += letter;
      }
    }
  }

  // Returns why the launcher must be ended, or null.
  const char* look(const Process& launcher) {
    const bool has_failed = summary()["status"] == "failed";
    const bool has_said_so = message_ != Ending::Message::kNone;
    failed_for_ += has_failed || has_said_so ? 1 : 0;
    if (failed_for_ > (has_failed && has_said_so ? 3 : 10)) return "the run has failed";
    // mpirun can deadlock as it ends. Each rank, and each remote host, is a child of its own. Ranks
    // that came and went between two looks cannot be told from a slow start, which gets more time.
    const std::string lease = launch_.out.empty() ? "" : version_of(launch_.out / ".lease");
    const Process::Children children = launcher.children();
    had_children_ |= children.live + children.dead > 0;
    childless_for_ = children.live == 0 && lease == lease_ && !is_srun_ ? childless_for_ + 1 : 0;
    if (had_children_ && childless_for_ > 10) return "its ranks are gone";
    if (!launch_.out.empty() && childless_for_ > launch_.timeout + 10) return "it has no ranks";
    // Rank 0 watches the other ranks, and touches its lease while it lives. But so long as its host
    // answers, a lease that stands still means only a slow disk or a suspended rank.
    still_for_ = lease == std::exchange(lease_, lease) ? still_for_ + 1 : 0;
    if (launch_.out.empty() || still_for_ < launch_.heartbeat_timeout + 10) return nullptr;
    still_for_ = 0;
    for (int tries = 0; tries < 2; ++tries) {
      if (!cluster_.those_that_answer({launch_.first_host}).empty()) return nullptr;
    }
    return lease == version_of(launch_.out / ".lease") ? "the host of rank 0 does not answer"
                                                       : nullptr;
  }

  Ending ending(int status) const {
    // Open MPI 5's mpirun exits with 0 when it loses a node.
    Json own = summary();
    const bool is_unfinished =
        has_lost_daemon_ || own["status"] == "running" || own["status"] == "failed";
    return {status == 0 && is_unfinished ? 1 : status, summary(), message_};
  }

 private:
  Json summary() const {
    const bool is_fresh =
        !launch_.out.empty() && version_of(launch_.out / "summary.json") != summary_before_;
    return is_fresh ? read_summary(launch_.out) : Json::object();
  }

  void take_line(const std::string& line) {
    const auto has = [&](const char* words) { return line.find(words) != std::string::npos; };
    has_lost_daemon_ |= has("has lost communication");
    if (message_ != Ending::Message::kNone || !(has_lost_daemon_ || has("lockstep: error:")))
      return;
    const bool is_lost =
        has_lost_daemon_ ||
        std::ranges::any_of(std::array{"timeout", "without a word", "MPI_", "NCCL"}, has);
    message_ = is_lost ? Ending::Message::kLostRank : Ending::Message::kOtherError;
  }

  const Cluster& cluster_;
  const Launch& launch_;
  bool is_srun_ = std::ranges::count(launch_.command, "srun") > 0;
  std::string summary_before_ = version_of(launch_.out / "summary.json");
  std::string line_;
  Ending::Message message_ = Ending::Message::kNone;
  bool has_lost_daemon_ = false;
  bool had_children_ = false;
  std::string lease_;
  int failed_for_ = 0;
  int childless_for_ = 0;
  int still_for_ = 0;
};

}  // namespace

void pass_on_signals() {
  for (const int number : {SIGUSR1, SIGTERM, SIGINT, SIGHUP}) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) continue;  // It runs under nohup.
    action.sa_handler = [](int /*number*/) {
      stop_signalled = true;
      if (const pid_t id = running_launcher; id > 0) kill(id, SIGUSR1);
    };
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
  std::signal(SIGTSTP, [](int /*number*/) {  // Ctrl-Z. Launchers pass both signals on to the ranks.
    const pid_t id = running_launcher;
    if (id > 0) kill(id, SIGTSTP);
    raise(SIGSTOP);
    if (id > 0) kill(id, SIGCONT);
  });
}

bool was_signalled() { return stop_signalled; }

Ending run_launcher(const Cluster& cluster, const Launch& launch) {
  // Without keepalives, mpirun waits for a node that is cut off long after the ranks have given up.
  for (const char* runtime : {"OMPI", "PRTE"}) {
    for (const auto& [name, value] : {std::pair("time", "20"), {"intvl", "20"}, {"probes", "6"}})
      setenv(fmt::format("{}_MCA_oob_tcp_keepalive_{}", runtime, name).c_str(), value, 0);
  }
  LaunchWatch watch(cluster, launch);
  Process launcher(launch.command, Process::Streams::kPipeErrors);
  running_launcher = launcher.id();
  if (stop_signalled && launcher.id() > 0) kill(launcher.id(), SIGUSR1);
  const char* cause = nullptr;
  for (double looked_at = now(); !launcher.status() && cause == nullptr;) {
    if (const std::optional<std::string> text = launcher.read(0.1)) {
      watch.hear(*text);
    } else {
      sleep_seconds(0.01);
    }
    if (now() - looked_at < 1) continue;
    cause = watch.look(launcher);
    looked_at = now();
  }
  running_launcher = -1;
  const std::optional<int> status = launcher.status();
  if (!status) print_err("Ending the launcher, since {}.\n", cause);
  launcher.end();
  std::optional<std::string> text;
  for (const double ended = now(); now() - ended < 3 && (text = launcher.read(0.1));)
    watch.hear(*text);
  return watch.ending(status.value_or(1));
}

}  // namespace lockstep::supervise
