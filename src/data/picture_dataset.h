#pragma once

#include "io/picture_folder.h"
#include "src/data/images.h"
#include "src/data/subset.h"
#include "src/model/spec.h"

namespace lockstep {

// A folder of pictures, which are decoded as they are read. Copies and subsets share the listing.
class PictureDataset : public Dataset {
 public:
  // If it is `labelled`, each subfolder is a class.
  PictureDataset(const io::Path& path, bool labelled);

  Index size() const override { return subset.size(); }
  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index label_of(Index sample) const override;
  bool is_slow_to_read() const override { return true; }
  std::vector<std::string> file_names() const override;
  bool has_bytes() const override { return task_.byte_scale != ByteScale::kUndivided; }

  std::vector<std::string> classes() const;
  Sides common_size() const;  // Refuses pictures whose sizes differ, as far as a few of them show.
  // Of the names and sizes, and for a small folder of the contents too.
  std::string digest() const;
  // Decodes all pictures if the folder is small or if `always`, and names those that are damaged.
  void check_pictures(bool always, int threads) const;

  // From now on, `read` prepares samples for `task`. Refuses a folder that does not fit it.
  void serve(const Task& task);

  Augmentation augmentation;

 private:
  bool is_small() const;
  void match_classes();
  void read_pixels(Index sample, std::optional<Key> variation, std::span<std::uint8_t> out) const;

  std::shared_ptr<const io::PictureFolder> folder_;
  bool labelled_;
  Task task_;
  std::vector<Index> labels_;  // By subfolder.

 public:
  Subset subset;
};

}  // namespace lockstep
