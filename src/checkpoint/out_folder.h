#pragma once

#include <optional>

#include "io/checkpoint.h"
#include "io/lease.h"
#include "src/checkpoint/saved_run.h"

namespace lockstep {

// The checkpoints in --out. Only the leader has one.
class OutFolder {
 public:
  // Makes the folder, and refuses one that cannot be written or that another job has.
  OutFolder(io::Path folder, Index keep);

  io::Path operator/(const std::string& name) const { return folder_ / name; }

  const io::Lease& lease() const { return *lease_; }

  // The newest checkpoint that is whole, if the folder holds a run. Damaged ones are reported in
  // `notes`; if no other is left, they are refused.
  std::optional<io::Checkpoint> newest(std::vector<std::string>& notes) const;

  // Writes checkpoint-STEP.h5, makes it the latest and perhaps the best, and drops old ones.
  void save(const io::Checkpoint& checkpoint, Index step, bool is_best) const;

  // The steps of the numbered checkpoints that a save at this step leaves, and at least the last.
  std::vector<Index> steps_kept_at(Index step) const;

  // Makes an earlier checkpoint the latest. What came after it moves to a subfolder, and best.h5
  // becomes what it was then. Returns notes for the user.
  std::vector<std::string> go_back_to(const io::Path& checkpoint, const TrainState& state) const;
  // Whether this is a job that did so before it was restarted, and must not do it again.
  bool has_gone_back() const;

  // Copies a checkpoint to latest.h5 and perhaps best.h5. That also completes a save that was cut
  // off.
  void publish(const io::Path& checkpoint, bool is_best) const;

 private:
  std::map<Index, io::Path> numbered() const;
  void remove_stale_files() const;

  io::Path folder_;
  Index keep_;  // How many numbered checkpoints stay.
  std::unique_ptr<io::Lease> lease_;
  io::Check holds_lease_ = [this] { lease_->check(); };
};

}  // namespace lockstep
