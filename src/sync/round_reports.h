#pragma once

#include "src/sync/worker.h"

namespace lockstep {

// The notices that ranks would exchange in every step, saved up to travel with an average.
class RoundReports {
 public:
  explicit RoundReports(const ProcessGroup& group) : group_(group.split(0)), all_(group.size()) {}

  void add(const Notices& notices);
  // `counters` sums those of the workers that this rank speaks for.
  void send(const StepCounters& counters);
  // Waits for all ranks' reports, adds them to `notices`, and sets the run's counts of skipped
  // steps.
  void deliver(Notices& notices, StepCounters& of_run);

 private:
  struct Report {
    Index skipped = 0;
    Index skipped_in_a_row = 0;
    // These five are those of Fault.
    Index step = 0;
    Index last_step = 0;
    Index count = 0;
    Index in_a_row = 0;
    std::int32_t rank = 0;
    std::uint32_t requests = kNoRequest;
    std::array<char, 96> tensor{};
  };

  ProcessGroup group_;
  Report mine_;
  std::vector<Report> all_;
};

}  // namespace lockstep
