#pragma once

#include "src/sync/sync.h"

namespace lockstep {

// What ranks would tell each other in every step, saved up to travel with an average.
class RoundReports {
 public:
  explicit RoundReports(const ProcessGroup& group) : group_(group.split(0)), all_(group.size()) {}

  void add(const StepResult& result);
  // `skipped` counts the steps of the workers that this rank speaks for.
  void send(Index skipped, bool has_finite_weights);
  // Returns the first rank whose weights are not finite, if any.
  std::optional<int> receive();
  // Gives a step the requests and the worst fault of all that were received.
  void deliver(StepResult& result, StepCounters& of_run);

 private:
  struct Report {
    Index skipped = 0;
    Index fault_step = 0;  // 0: none.
    Index in_a_row = 0;
    std::int32_t fault_rank = 0;
    std::uint16_t requests = kNoRequest;
    std::uint16_t has_finite_weights = 1;
    std::array<char, 96> tensor{};
  };

  ProcessGroup group_;
  Report mine_;
  std::vector<Report> all_;
};

}  // namespace lockstep
