#include "src/job/job.h"

#include <cstdio>
#include <cstdlib>

#include "collectives/transports/mpi.h"
#include "ops/base/machine.h"
#include "ops/base/ticker.h"
#include "src/job/heartbeat.h"
#include "src/job/shared_errors.h"
#include "src/job/stall_probe.h"

namespace lockstep {
namespace {

// For a job of one. The innermost launcher knows how many copies it has started.
void refuse_lone_copies() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* copies = std::getenv(name);
    if (copies == nullptr) continue;
    if (std::strtol(copies, nullptr, 10) <= 1) return;
    refuse(
        "{} says that {} tasks were started, but they cannot find each other. Use srun --mpi=pmix, "
        "or the mpirun of the MPI that Lockstep was built with.",
        name, copies);
  }
}

bool mpi_is_running() {
  int started = 0;
  return MPI_Initialized(&started) == MPI_SUCCESS && started != 0;
}

// A blocked call cannot be unwound, so the process ends here, and the launcher ends the job.
void exit_when_stuck(const std::string& message) {
  print_error(with_advice(TimedOut(message)));
  Job::exit_at_once();
}

}  // namespace

// MPI finds its peers through these too, so without them it could only make a job of one.
bool Job::is_under_launcher() {
  constexpr std::array kSigns{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_FD",
                              "ALPS_APP_PE"};
  return std::ranges::any_of(kSigns, [](const char* name) { return std::getenv(name) != nullptr; });
}

Job Job::start() {
  Timeout timeout{.seconds = 600, .on_stuck = exit_when_stuck};  // Until the flags have been read.
  if (!is_under_launcher()) {
    refuse_lone_copies();
    return Job(ProcessGroup(timeout));
  }
  int provided = 0;
  mpi::check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided),
             "MPI_Init_thread");
  if (provided < MPI_THREAD_SERIALIZED) fail("this MPI library does not allow threads.");
  const auto probe = std::make_shared<StallProbe>();
  timeout.extends = [probe](double /*waited*/) { return probe->poll(); };
  const char* node = std::getenv("LOCKSTEP_NODE");
  ProcessGroup group = mpi::make_group(MPI_COMM_WORLD, timeout, node == nullptr ? "" : node);
  if (group.size() == 1) refuse_lone_copies();
  probe->connect(group);
  return Job(std::move(group), probe);
}

Job::Job(ProcessGroup group, std::shared_ptr<StallProbe> probe)
    : ProcessGroup(std::move(group)), probe_(std::move(probe)), hosts_(all_gather(host_name())) {}

void Job::start_heartbeat(double limit) {
  if (!probe_ || size() == 1 || heartbeat_) return;
  std::vector<std::string> names(size());
  for (int rank = 0; rank < size(); ++rank) names[rank] = rank_name(*this, rank);
  heartbeat_ = std::make_shared<Heartbeat>(*this, std::move(names), limit);
}

void Job::set_failure_recorder(std::function<void(const Failure&)> recorder) const {
  if (heartbeat_) heartbeat_->set_recorder(std::move(recorder));
}

void Job::report(const Failure& failure) const {
  if (heartbeat_) heartbeat_->report(failure);
}

bool Job::claim_failure() const { return !heartbeat_ || heartbeat_->claim_failure(); }

void Job::exit_at_once() { std::_Exit(static_cast<int>(ExitStatus::kFailed)); }

void Job::leave() {
  if (!mpi_is_running()) return;
  // mpirun ends the job at the first non-zero exit, perhaps before the leader has printed why.
  std::fflush(nullptr);
  if (heartbeat_) heartbeat_->stop_watching();
  barrier();
  if (probe_) probe_->disconnect(timeout());
  heartbeat_.reset();
  MPI_Finalize();
}

void Job::abort(ExitStatus status) {
  std::fflush(nullptr);
  // MPI_Abort waits for the launcher, which may be cut off.
  const Ticker last_resort(2, [status] { std::_Exit(static_cast<int>(status)); });
  if (mpi_is_running()) MPI_Abort(MPI_COMM_WORLD, static_cast<int>(status));
  std::_Exit(static_cast<int>(status));
}

void Job::while_busy(const std::function<void()>& work) const {
  if (!probe_) return work();
  probe_->enter_busy(timeout().seconds / 4);
  const auto leave_busy = [](StallProbe* probe) { probe->leave_busy(); };
  const std::unique_ptr<StallProbe, decltype(leave_busy)> guard(probe_.get());
  work();
}

std::vector<int> Job::unresponsive_ranks() const {
  return probe_ ? probe_->unresponsive_ranks() : std::vector<int>();
}

}  // namespace lockstep
