#include <csignal>

#include "src/commands/command.h"
#include "src/job/shared_errors.h"
#include "src/job/stop_conditions.h"

namespace lockstep {
namespace {

ExitStatus run_job(cli::Arguments arguments) {
  // The supervisor is no rank, even where srun has started it.
  Job job =
      !arguments.empty() && arguments.front() == "supervise" ? Job(ProcessGroup()) : Job::start();
  ExitStatus status = ExitStatus::kDone;
  try {
    status = abort_on_lone_failure(job, [&] { return run_command(job, arguments); });
  } catch (const SharedError& error) {
    if (job.is_leader()) print_error(error.what());
    status = error.status();
  }
  job.leave();
  return status;
}

}  // namespace
}  // namespace lockstep

int main(int count, char** words) {
  if (count > 1 && std::string_view(words[1]) == "train") lockstep::catch_stop_signals();
  std::signal(SIGXFSZ, SIG_IGN);  // A write past the size limit then fails, and is reported.
  try {
    return static_cast<int>(lockstep::run_job(std::vector<std::string>(words + 1, words + count)));
  } catch (const std::exception&) {
    const lockstep::Error error = lockstep::current_error();
    lockstep::print_error(error.what());
    return static_cast<int>(error.status());
  }
}
