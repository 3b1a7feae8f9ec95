#pragma once

#include <future>

#include "src/checkpoint/part_store.h"
#include "src/checkpoint/slice_exchange.h"

// There is one way to save. The list of state is cut into files: the checkpoint, parts for what is
// too large for it, and parts for each worker. The leader writes the first kind, and each
// worker's first rank that worker's. Under a partition the ranks of the leader's node share the
// second kind, and otherwise that is the leader's too. Threads write in the background, and once
// the leader has heard that all parts are on disk, it commits the checkpoint that lists them.
namespace lockstep {

struct SaveOptions {
  Index part_bytes = Index{1} << 30;
  // The state is copied to host memory, and written from there. Otherwise it goes straight to the
  // files, and only syncing and renaming them is left for the background.
  bool takes_snapshot = true;
  // On the leader, the frozen weights as they came, which the device may hold rounded. They need no
  // snapshot, and those that lie in one of the run's parts are not written again.
  io::Checkpoint frozen;
  std::vector<int> writers{
      0};  // The ranks that write a large checkpoint's parts, from the leader on.
};

class Saver {
 public:
  // Every rank constructs it. Only the leader has a folder.
  Saver(const Job& job, RunFolder* folder, const PartStore& parts, Device& device, Stream& stream,
        SaveOptions options = {});

  // Every rank calls these two. Both fail if an earlier save has. The leader's thread calls
  // `before` and `after` around the commit, for files that must keep step with the checkpoint.
  void save(
      const StateDict& state, const std::vector<WorkerState>& workers, const SavedRun& run,
      io::Check before = [] {}, io::Check after = [] {});
  void wait();

  // Between steps: moves a save along. It fails as soon as one has, or another job has the folder.
  void poll();

  // Every rank calls it, after `wait`. The leader gets the digest of a checkpoint made from this
  // state.
  std::string weights_digest(const StateDict& state) const;

  // Whether a save copies frozen weights from a file, which is the run's own after the first.
  bool copies_from_file() const {
    return std::ranges::any_of(options_.frozen.arrays,
                               [](const io::NamedArray& array) { return !array.checksum.empty(); });
  }

  double seconds_since_save() const { return now() - saved_at_; }
  double longest_save() const { return longest_save_; }

 private:
  struct File {
    std::string stem;  // The start of its name.
    io::Checkpoint contents;
    int worker = StateTensor::kAll;
    int rank = 0;  // That writes it.
    std::unique_ptr<io::CheckpointWriter> writer;
  };

  // What a rank tells the leader of each part that it has written.
  struct Receipt {
    int worker;
    std::array<char, 32> digest;
  };

  std::vector<io::NamedArray> arrays_of(const StateDict& state) const;
  void connect(io::Checkpoint& contents, int reader, const StateDict& state,
               SliceExchange& exchange) const;
  void cut_into_parts(const std::vector<io::NamedArray>& arrays, const File& like,
                      std::vector<File>& files) const;
  std::vector<File> shared_files(const StateDict& shared, Index step) const;
  void take_snapshot(std::vector<File>& files);
  void write_arrays(std::span<File> files, Index step) const;
  io::Part commit_part(File& file);
  void commit(std::vector<File>& files, const std::vector<File>& of_others,
              const std::vector<std::string>& paths, SavedRun run, std::future<void> arrived,
              const io::Check& before);
  bool have_receipts_arrived();
  void join();

  const Job& job_;
  RunFolder* folder_;
  const PartStore& parts_;
  Device& device_;
  Stream& stream_;
  SaveOptions options_;
  std::unique_ptr<Transport> transport_;  // For receipts.
  std::unique_ptr<Transport> slices_transport_;
  HostBuffer<float> snapshot_;  // Kept between saves, since fresh pages cost more than the copy.
  double saved_at_ = now();
  double longest_save_ = 0;
  // The thread has these to itself while it runs.
  std::vector<Receipt> own_receipts_;
  FileNames unused_parts_;
  std::vector<Receipt> others_receipts_;
  std::future<double> writing_;  // Gives the seconds that the save took.
  // It goes before the thread is awaited, which so learns that no receipt will come.
  std::optional<std::promise<void>> arrival_;
};

}  // namespace lockstep
