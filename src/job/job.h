#pragma once

#include "collectives/process_group.h"
#include "src/job/failure.h"

namespace lockstep {

class Heartbeat;
class StallProbe;

// The group of all ranks that the launcher started, and the ways in which their processes end.
class Job : public ProcessGroup {
 public:
  // Starts MPI. A program started without a launcher is a job of one rank, and does without MPI.
  static Job start();
  static bool is_under_launcher();
  // All ranks of the group construct it together.
  explicit Job(ProcessGroup group, std::shared_ptr<StallProbe> probe = {});

  // One of these ends every job: `leave` on all ranks together, or `abort` on any one.
  void leave();
  [[noreturn]] static void abort(ExitStatus status);
  [[noreturn]] static void exit_at_once();  // As failed. Any thread may call it.

  // From now on, a rank that is silent for so long ends the job. Every rank calls it.
  void start_heartbeat(double limit);
  // These three are Heartbeat's. A job without one records only the failures that it claims.
  void set_failure_recorder(std::function<void(const Failure&)> recorder) const;
  void report(const Failure& failure) const;
  bool claim_failure() const;

  const std::vector<std::string>& hosts() const { return hosts_; }  // By rank.

  // Runs work that may wait for a disk, and that uses no Communicator. For up to an hour, ranks
  // that wait meanwhile do not take this one for stuck, unless the whole process stops.
  void while_busy(const std::function<void()>& work) const;
  // After a wait has timed out, finds the ranks that do not answer.
  std::vector<int> unresponsive_ranks() const;

 private:
  std::shared_ptr<StallProbe> probe_;
  std::vector<std::string> hosts_;
  std::shared_ptr<Heartbeat> heartbeat_;
};

}  // namespace lockstep
