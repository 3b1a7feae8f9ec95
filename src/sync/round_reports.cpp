#include "src/sync/round_reports.h"

namespace lockstep {

void RoundReports::add(const StepResult& result) {
  mine_.requests |= result.requests;
  if (!result.fault) return;
  const Fault& fault = *result.fault;
  mine_.in_a_row = std::max(mine_.in_a_row, fault.in_a_row);
  if (mine_.fault_step > 0) return;
  mine_.fault_step = fault.step;
  mine_.fault_rank = fault.rank;
  fault.tensor.copy(mine_.tensor.data(), mine_.tensor.size() - 1);
}

void RoundReports::send(Index skipped, bool has_finite_weights) {
  mine_.skipped = skipped;
  mine_.has_finite_weights = has_finite_weights ? 1 : 0;
  group_.start_all_gather(std::as_bytes(std::span(&mine_, 1)),
                          std::as_writable_bytes(std::span(all_)));
  mine_ = {};
}

std::optional<int> RoundReports::receive() {
  group_.finish_all_gather();
  const auto bad = std::ranges::find(all_, 0, &Report::has_finite_weights);
  return bad == all_.end() ? std::nullopt : std::optional<int>(bad - all_.begin());
}

void RoundReports::deliver(StepResult& result, StepCounters& of_run) {
  of_run.skipped = 0;
  for (const Report& report : all_) {
    of_run.skipped += report.skipped;
    result.requests |= report.requests;
    if (report.in_a_row > (result.fault ? result.fault->in_a_row : 0))
      result.fault = {report.fault_step, report.fault_rank, report.tensor.data(), report.in_a_row};
  }
  // What was asked for again since the reports left is now being done.
  mine_.requests &= static_cast<std::uint16_t>(~result.requests);
}

}  // namespace lockstep
