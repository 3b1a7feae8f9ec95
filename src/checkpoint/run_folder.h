#pragma once

#include <set>

#include "io/checkpoint.h"
#include "io/lease.h"
#include "src/optim/train_state.h"

// The checkpoints in --out. The folder changes by one atomic rename at a time, and a start can read
// each state between two renames truly: parts come before the checkpoint that lists them, and go
// after the last one that does.
namespace lockstep {

constexpr const char* kLatest = "latest.h5";
constexpr const char* kBest = "best.h5";
constexpr const char* kHeldOut = "held-out.txt";

using FileNames = std::set<std::string>;

std::string numbered_name(Index step);
std::optional<Index> step_in_name(const std::string& name);
FileNames files_in(const io::Path& folder);  // None if it cannot be listed.
FileNames parts_listed_in(const io::Checkpoint& checkpoint);

// Only the leader has one.
class RunFolder {
 public:
  // Makes the folder, and refuses one that cannot be written or that another job has.
  RunFolder(io::Path folder, Index keep, Index part_bytes);

  const io::Path& path() const { return folder_; }
  io::Path operator/(const std::string& name) const { return folder_ / name; }
  const io::Lease& lease() const { return *lease_; }
  io::Check holds_lease() const {
    return [this] { lease_->check(); };
  }

  // Those that a run may resume from, best first.
  std::vector<io::Path> checkpoints() const;

  // Makes this checkpoint-STEP.h5, the latest and perhaps the best, and drops old ones.
  void commit(io::CheckpointWriter& writer, const TrainState& state, const FileNames& parts);
  // Makes one of the folder's checkpoints the latest and perhaps the best.
  void publish(const std::string& name, bool is_best);
  void copy_as(const std::string& name, const std::string& existing);
  // A copy, or of a large file a hard link that is read-only.
  void duplicate(const io::Path& path, const io::Path& existing) const;

  // Finds out which checkpoints the folder holds, those that users put there too.
  void scan();
  const FileNames& parts_of(const std::string& name) { return files_[name].parts; }
  // Nothing, if a checkpoint could not be read, so that any part may be in use.
  std::optional<FileNames> parts_in_use() const;
  // Those that the last checkpoint to list them has gone from, since the last call.
  FileNames take_unused_parts();

 private:
  struct File {
    std::filesystem::file_time_type written;
    FileNames parts;
  };

  void record(const std::string& name, FileNames parts);
  void drop_old(Index step);

  io::Path folder_;
  Index keep_;  // How many numbered checkpoints stay.
  Index part_bytes_;
  std::unique_ptr<io::Lease> lease_;
  std::map<std::string, File> files_;  // Each .h5 file.
  std::set<Index> steps_;              // Of the numbered checkpoints.
  std::map<std::string, int> users_;   // Of each part.
  FileNames unused_;
  bool has_unreadable_ = false;
  double next_scan_ = 0;
};

}  // namespace lockstep
