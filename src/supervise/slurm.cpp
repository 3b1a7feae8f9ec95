#include <poll.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "src/job/flag_value.h"
#include "src/job/terminal.h"
#include "src/supervise/cluster.h"

namespace lockstep::supervise {
namespace {

constexpr double kLongestSlurmCall = 120;

Words node_probe(const std::string& node) {
  return {"srun",      "--overlap",  "--input=none",       "--mpi=none",
          "--nodes=1", "--ntasks=1", "--nodelist=" + node, "true"};
}

// Slurm does not count a job that was cancelled as running. A node that is cut off keeps asking: if
// its script ended, the job would count as failed once the node is back.
bool is_running(const std::string& job) {
  for (;; sleep_seconds(5)) {
    const Answer answer = ask({"scontrol", "show", "job", job}, kLongestSlurmCall);
    const auto says = [&](const char* words) {
      return answer.text.find(words) != std::string::npos;
    };
    if (answer.status == 0 || answer.status == 127 || says("Invalid job id"))
      return says("JobState=RUNNING");
  }
}

void requeue_job(const std::string& job) {
  if (!is_running(job)) return;
  print_err("Requeueing job {}.\n", job);
  print_err("{}", ask({"scontrol", "requeue", job}, kLongestSlurmCall).text);
}

class SlurmAllocation : public Cluster {
 public:
  SlurmAllocation() {
    all_hosts = {host_name()};
    if (const std::string list = environment("SLURM_JOB_NODELIST"); !list.empty()) {
      const Answer names = ask({"scontrol", "show", "hostnames", list}, kLongestSlurmCall);
      if (names.status != 0)
        fail("scontrol cannot list the job's nodes: {}", printable(names.text));
      all_hosts = split(trim(names.text), '\n');
    }
    const Index each = cli::parse_whole(environment("SLURM_NTASKS_PER_NODE", "1"), 1);
    tasks_ = cli::parse_whole(
        environment("SLURM_NTASKS", std::to_string(each * std::ssize(all_hosts))), 1);
    // One task of an array has the array's own job id, which scontrol takes for all of its tasks.
    if (const std::string array = environment("SLURM_ARRAY_JOB_ID"); !array.empty())
      job_ = array + "_" + environment("SLURM_ARRAY_TASK_ID");
    const std::string chosen = environment("LOCKSTEP_LAUNCHER");
    if (!chosen.empty() && chosen != "srun" && chosen != "mpirun")
      refuse("LOCKSTEP_LAUNCHER is {}, and must be srun or mpirun.", printable(chosen));
    uses_srun_ =
        chosen.empty()
            ? ask({"srun", "--mpi=list"}, kLongestSlurmCall).text.find("pmix") != std::string::npos
            : chosen == "srun";
  }

  Words first_hosts() const override { return all_hosts; }

  Words launcher(const Words& hosts, Index most_ranks) const override {
    const Index ranks =
        std::clamp(tasks_ * std::ssize(hosts) / std::ssize(all_hosts), Index{1}, most_ranks);
    const Index each = ceil_div(tasks_, std::ssize(all_hosts));
    const Index nodes = ceil_div(ranks, each);
    const std::string list = join(std::span(hosts).first(nodes), ",");
    // A step that lost a node keeps its CPUs for as long as Slurm waits for that node.
    Words words{"env"};
    if (!environment("LOCKSTEP_RESTARTS").empty()) words.emplace_back("SLURM_OVERLAP=1");
    const auto add = [&](const Words& more) {
      words.insert(words.end(), more.begin(), more.end());
    };
    if (uses_srun_) {
      add({"srun", "--mpi=pmix", "--kill-on-bad-exit=1", "--cpus-per-task=" + cpus_});
      if (ranks < tasks_)
        add({fmt::format("--nodes={}", nodes), fmt::format("--ntasks={}", ranks),
             "--nodelist=" + list});
    } else {  // mpirun takes its nodes from these variables.
      if (ranks < tasks_)
        add({"SLURM_NODELIST=" + list, fmt::format("SLURM_TASKS_PER_NODE={}(x{})", each, nodes)});
      add({"mpirun", "--bind-to", "none", "-np", std::to_string(ranks), "--map-by", "slot"});
    }
    return words;
  }

  Words probe(const std::string& host) const override { return node_probe(host); }
  Words default_flags() const override { return {"--threads", cpus_}; }

  // Under --no-kill, Slurm 22 would leave a job that has lost its first node running without its
  // script.
  std::unique_ptr<Process> start_deputies(const Words& hosts,
                                          const std::string& program) const override {
    const std::span chosen = std::span(hosts).subspan(1, std::min<size_t>(2, hosts.size() - 1));
    if (chosen.empty()) return {};
    return std::make_unique<Process>(
        Words{"srun", "--overlap", "--gres=none", "--mem=0", "--mpi=none", "--job-name=deputy",
              fmt::format("--nodes={}", chosen.size()), fmt::format("--ntasks={}", chosen.size()),
              "--nodelist=" + join(chosen, ","), program, "supervise", "deputy", all_hosts.front(),
              job_},
        Process::Streams::kPipeInput);
  }

  bool is_cancelled(bool /*signalled*/) const override { return !is_running(job_); }
  void requeue() const override { requeue_job(job_); }

 private:
  std::string job_ = environment("SLURM_JOB_ID");
  std::string cpus_ = environment("SLURM_CPUS_PER_TASK", "1");
  Index tasks_ = 1;
  bool uses_srun_ = true;
};

}  // namespace

std::unique_ptr<Cluster> slurm_allocation() { return std::make_unique<SlurmAllocation>(); }

void act_as_deputy(const std::string& first_node, const std::string& job) {
  constexpr int kSilentMilliseconds = 20000;
  std::signal(SIGUSR1, SIG_IGN);
  const auto answers = [&] { return ask(node_probe(first_node), 10).status == 0; };
  if (!answers()) return;  // Then it could not tell a lost node either.
  std::array<char, 256> lines{};
  for (bool has_input = true; has_input;) {
    pollfd input{STDIN_FILENO, POLLIN, 0};
    if (poll(&input, 1, kSilentMilliseconds) > 0) {
      has_input = read(STDIN_FILENO, lines.data(), lines.size()) > 0;
      if (has_input) continue;
    }
    if (is_running(job) && !answers() && !answers()) requeue_job(job);
  }
}

}  // namespace lockstep::supervise
