#pragma once

#include <future>

#include "src/checkpoint/out_folder.h"

namespace lockstep {

// An array that is read from the device, a piece at a time, whenever its values are asked for.
io::NamedArray array_on_device(const StateTensor& tensor, Stream& stream);
bool are_finite(ConstFloats values);

// The digest of the fp32 tensors under model/, by which ranks compare their weights.
std::string replica_digest(const StateDict& state, Stream& stream);

// Given each rank's digest, fails unless all are equal, and names a rank outside the majority.
void check_replicas(const Job& job, const std::vector<std::string>& digests, Index step);

struct SaveOptions {
  // The leader copies the state to host memory, and writes it from there while training goes on.
  // Otherwise training waits.
  bool takes_snapshot = true;
  // On the leader, the weights as they came, for each tensor of the state that is `narrow`.
  io::Checkpoint frozen;
};

class Saver {
 public:
  // Only the leader has a folder.
  Saver(const Job& job, const OutFolder* folder, Device& device, Stream& stream,
        SaveOptions options = {})
      : job_(job),
        folder_(folder),
        device_(device),
        stream_(stream),
        options_(std::move(options)) {}

  // Every rank calls these two. Both fail if an earlier write has. The leader's writing thread
  // calls `before` and `after` around the checkpoint, for files that must keep step with it.
  void save(
      const StateDict& state, const SavedRun& run, io::Check before = [] {},
      io::Check after = [] {});
  void wait();

  // On the leader, between steps: fails as soon as a write has, or another job has the folder.
  void check();

  // On the leader, after `wait`: the digest of a checkpoint made from this state.
  std::string weights_digest(const StateDict& state) const;

  // Whether a save copies frozen weights from a file, which is the run's own after the first.
  bool copies_from_file() const {
    return std::ranges::any_of(options_.frozen.arrays,
                               [](const io::NamedArray& array) { return !array.checksum.empty(); });
  }

  double seconds_since_save() const { return now() - saved_at_; }
  double longest_save() const { return longest_save_; }

 private:
  io::NamedArray array_in_place(const StateTensor& tensor) const;
  std::vector<Floats> lay_out(const StateDict& state, io::Checkpoint& checkpoint);
  std::string digest_of_unfrozen(io::Checkpoint checkpoint) const;
  void write(io::Checkpoint checkpoint, const SavedRun& run);
  void collect_shards(const StateDict& state, const std::vector<Floats>& targets) const;
  void join();

  const Job& job_;
  const OutFolder* folder_;
  Device& device_;
  Stream& stream_;
  SaveOptions options_;
  HostBuffer<float> snapshot_;  // Kept between saves, since fresh pages cost more than the copy.
  double saved_at_ = now();
  double longest_save_ = 0;
  std::future<double> writing_;  // Gives the seconds that the save took.
};

}  // namespace lockstep
