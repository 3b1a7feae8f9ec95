#pragma once

#include "collectives/process_group.h"
#include "src/data/task.h"
#include "src/monitor/class_scores.h"

namespace lockstep {

// Counts a classifier's predictions on one rank. Counts are whole, so their order changes no bit.
class ClassTally {
 public:
  explicit ClassTally(const Task& task);

  void add(Stream& stream, const Batch& batch, ConstTensor outputs);
  ClassScores total(const ProcessGroup& group) const;  // Every rank calls it.

 private:
  void add_sample(ConstFloats outputs, Index label);

  const Task& task_;
  ClassScores mine_;
  std::array<std::vector<float>, 2> chances_;  // Of the second of two classes, by the true class.
};

}  // namespace lockstep
