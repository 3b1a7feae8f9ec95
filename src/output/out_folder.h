#pragma once

#include <optional>

#include "io/checkpoint.h"
#include "src/training/saved_run.h"

namespace lockstep {

// The checkpoints in --out. Only the leader has one.
class OutFolder {
 public:
  // Makes the folder, and refuses one that cannot be written.
  explicit OutFolder(const OutputSettings& settings);

  io::Path operator/(const std::string& name) const { return settings_.folder / name; }

  // The newest checkpoint that is whole, if the folder holds a run. Damaged ones are reported in
  // `notes`; if no other is left, they are refused.
  std::optional<io::Checkpoint> newest(std::vector<std::string>& notes) const;

  // Writes checkpoint-STEP.h5, makes it the latest and perhaps the best, and drops old ones.
  void save(const io::Checkpoint& checkpoint, Index step, bool is_best) const;

  // Completes a save that was cut off after its first file.
  void restore_links(const io::Path& checkpoint, bool is_best) const;

 private:
  std::map<Index, io::Path> numbered() const;

  OutputSettings settings_;
};

}  // namespace lockstep
