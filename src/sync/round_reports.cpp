#include "src/sync/round_reports.h"

namespace lockstep {

void RoundReports::add(const Notices& notices) {
  mine_.requests |= notices.requests;
  for (const Fault& fault : notices.faults) {
    mine_.in_a_row = std::max(mine_.in_a_row, fault.in_a_row);
    mine_.last_step = fault.step;
    if (mine_.count++ > 0) continue;
    mine_.step = fault.step;
    mine_.rank = fault.rank;
    fault.tensor.copy(mine_.tensor.data(), mine_.tensor.size() - 1);
  }
}

void RoundReports::send(const StepCounters& counters) {
  mine_.skipped = counters.skipped;
  mine_.skipped_in_a_row = counters.skipped_in_a_row;
  group_.start_all_gather(std::as_bytes(std::span(&mine_, 1)),
                          std::as_writable_bytes(std::span(all_)));
  mine_ = {};
}

void RoundReports::deliver(Notices& notices, StepCounters& of_run) {
  group_.finish_all_gather();
  of_run.skipped = of_run.skipped_in_a_row = 0;
  for (const Report& report : all_) {
    of_run.skipped += report.skipped;
    of_run.skipped_in_a_row = std::max(of_run.skipped_in_a_row, report.skipped_in_a_row);
    notices.requests |= report.requests;
    if (report.count > 0)
      notices.faults.push_back({report.step, report.last_step, report.count, report.in_a_row,
                                report.rank, report.tensor.data()});
  }
  // What was asked for again since the reports left is now being done.
  mine_.requests &= ~notices.requests;
}

}  // namespace lockstep
