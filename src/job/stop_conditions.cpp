#include "src/job/stop_conditions.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <limits>
#include <thread>

#include "ops/base/clock.h"

namespace lockstep {
namespace {

std::atomic<bool> signalled = false;
std::atomic<bool> terminated = false;

// The first validation and the first save have not been timed yet.
double with_spare_time(double seconds) { return seconds - std::min(seconds / 10, 60.0); }

}  // namespace

void catch_stop_signals() {
  sigset_t caught;
  sigemptyset(&caught);
  for (const int number : {SIGUSR1, SIGTERM, SIGINT}) {
    struct sigaction action {};
    action.sa_handler = [](int caught_number) {
      signalled = true;
      if (caught_number == SIGTERM) terminated = true;
    };
    action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
    sigaction(number, &action, nullptr);
    sigaddset(&caught, number);
  }
  // Only an idle thread may take them. oneDNN's AVX-512 product points the stack at a heap buffer,
  // and a signal's frame would overwrite what lies below it. Later threads inherit the mask.
  std::thread([] {
    while (true) pause();
  }).detach();
  pthread_sigmask(SIG_BLOCK, &caught, nullptr);
}

bool was_terminated() { return terminated; }

StopConditions::StopConditions(double limit)
    : end_(limit > 0 ? now() + with_spare_time(limit) : std::numeric_limits<double>::max()) {
  const char* job_end = std::getenv("SLURM_JOB_END_TIME");
  if (job_end == nullptr) return;
  // A time in the past is stale: the variable does not follow a job whose limit was raised.
  const double left = std::strtod(job_end, nullptr) - static_cast<double>(std::time(nullptr));
  if (left > 0) end_ = std::min(end_, now() + with_spare_time(left));
}

bool StopConditions::must_stop(double save_seconds, Index max_request_delay) {
  const double time = now();
  if (last_call_ > 0) longest_step_ = std::max(longest_step_, time - last_call_);
  last_call_ = time;
  if (calls_++ == 0) first_call_ = time;
  const double mean_step =
      (time - first_call_) / static_cast<double>(std::max<Index>(1, calls_ - 1));
  const double notice = 1.25 * static_cast<double>(max_request_delay) * mean_step;
  return signalled || time + notice + 2 * (longest_step_ + save_seconds) > end_;
}

}  // namespace lockstep
