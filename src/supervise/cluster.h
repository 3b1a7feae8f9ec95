#pragma once

#include "src/job/process.h"

namespace lockstep::supervise {

// Where a supervised job runs: in an allocation of Slurm, or on the hosts of a host file.
class Cluster {
 public:
  virtual ~Cluster() = default;

  // Those that the first launch uses.
  virtual Words first_hosts() const = 0;
  // The command that starts at most `most_ranks` ranks of the program, with rank 0 on the first
  // host.
  virtual Words launcher(const Words& hosts, Index most_ranks) const = 0;
  // A command that succeeds if the host answers.
  virtual Words probe(const std::string& host) const = 0;
  // Flags for the ranks, which those of the user override.
  virtual Words default_flags() const { return {}; }

  // Returns a process that watches over this one for as long as it is sent a line now and then, or
  // null.
  virtual std::unique_ptr<Process> start_deputies(const Words& /*hosts*/,
                                                  const std::string& /*program*/) const {
    return {};
  }
  // Whether the job is being ended for good. `signalled`: this process has been told to stop.
  virtual bool is_cancelled(bool signalled) const = 0;
  // Has the job run again later, if that can be done.
  virtual void requeue() const {}

  Words those_that_answer(const Words& hosts) const {
    constexpr double kLongestProbe = 10;
    std::vector<Words> probes;
    for (const std::string& host : hosts) probes.push_back(probe(host));
    Words alive;
    for (size_t i = 0; const Answer& answer : ask_all(probes, kLongestProbe)) {
      if (answer.status == 0) alive.push_back(hosts[i]);
      ++i;
    }
    return alive;
  }

  Words all_hosts;
};

std::unique_ptr<Cluster> slurm_allocation();
std::unique_ptr<Cluster> hosts_of_file(const io::Path& path);

// Runs on another node, and requeues the job if the first node falls silent.
void act_as_deputy(const std::string& first_node, const std::string& job);

}  // namespace lockstep::supervise
