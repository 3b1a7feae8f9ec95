#pragma once

#include <future>

#include "src/checkpoint/out_folder.h"

namespace lockstep {

// The digest of the tensors under model/, which is that of a checkpoint made from this state.
std::string weights_digest(const StateDict& state, Stream& stream);

// Given each rank's digest, fails unless all are equal, and names a rank outside the majority.
void check_replicas(const Job& job, const std::vector<std::string>& digests, Index step);

// In values. A CPU's state of more is written from where it lies while training waits, since a copy
// would take a third of all its memory.
constexpr Index kLargestCpuSnapshot = Index{1} << 28;

// Copies a run's state to the leader's host memory, and writes it from there while training goes
// on.
class Saver {
 public:
  // Only the leader has a folder.
  Saver(const Job& job, const OutFolder* folder, Device& device, Stream& stream)
      : job_(job), folder_(folder), device_(device), stream_(stream) {}

  // Every rank calls these two. Both fail if an earlier write has. The leader's writing thread
  // calls `before` and `after` around the checkpoint, for files that must keep step with it.
  void save(
      const StateDict& state, const SavedRun& run, io::Check before = [] {},
      io::Check after = [] {});
  void wait();

  // On the leader, between steps: fails as soon as a write has, or another job has the folder.
  void check();

  double seconds_since_save() const { return now() - saved_at_; }
  double longest_save() const { return longest_save_; }

 private:
  std::vector<Floats> lay_out(const StateDict& state, bool in_place, io::Checkpoint& checkpoint);
  void collect_shards(const StateDict& state, const std::vector<Floats>& targets) const;
  void join();

  const Job& job_;
  const OutFolder* folder_;
  Device& device_;
  Stream& stream_;
  HostBuffer<float> snapshot_;  // Kept between saves, since fresh pages cost more than the copy.
  double saved_at_ = now();
  double longest_save_ = 0;
  std::future<double> writing_;  // Gives the seconds that the save took.
};

}  // namespace lockstep
