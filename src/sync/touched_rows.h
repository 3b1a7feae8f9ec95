#pragma once

#include <string>
#include <vector>

#include "collectives/process_group.h"
#include "src/model/parameters.h"

// The sparse allreduce has two halves. Here the ranks agree on the rows of each table that any of
// them will touch. Those rows then lie side by side in the gradient, and any allreduce sums them.
namespace lockstep {

// Appends rising ids below `limit`, as a list or as a bitmap, whichever is shorter.
void pack_ids(const std::vector<Index>& ids, Index limit, std::string& message);
// Takes one such set from the front of the message, and appends its ids.
void unpack_ids(std::string_view& message, Index limit, std::vector<Index>& ids);

// A step's ids travel with the records of the step before, so they cost no round trip.
class TouchedRows {
 public:
  TouchedRows(ProcessGroup group, std::vector<Parameter*> tables)
      : group_(std::move(group)), tables_(std::move(tables)), ahead_(tables_.size()) {}

  // `find` adds the rows that this rank touches in a step to each table's `rows`.
  using Find = std::function<void()>;

  // Every rank calls it. Makes each table's `rows` the sorted union of all ranks'.
  void unite(Index step, const Find& find);
  // Leaves the tables as they are. No rank has more than `most_samples` in that step.
  void look_ahead(Index step, Index most_samples, const Find& find);
  // It has the same length on all ranks, each of which must receive all.
  const std::string& message_ahead() const { return message_; }
  void receive_ahead(std::string_view message);

  Index bytes_sent() const { return bytes_sent_; }

 private:
  void pack(const Find& find);
  void swap_rows();

  ProcessGroup group_;
  std::vector<Parameter*> tables_;
  std::vector<std::vector<Index>> ahead_;  // By table.
  Index step_ahead_ = -1;
  std::string message_;
  Index bytes_sent_ = 0;
};

}  // namespace lockstep
