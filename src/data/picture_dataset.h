#pragma once

#include "io/pictures/folder.h"
#include "src/data/images.h"
#include "src/data/new_data.h"
#include "src/data/subset.h"
#include "src/model/spec.h"

namespace lockstep {

// A folder of pictures, which are decoded as they are read. Copies and subsets share the listing.
class PictureDataset : public SampleFile {
 public:
  // If it is `labelled`, each subfolder is a class.
  PictureDataset(const DataFiles& files, bool labelled);

  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index label_of(Index sample) const override;
  bool is_slow_to_read() const override { return true; }
  std::vector<std::string> file_names() const override;
  bool has_bytes() const override { return task_.byte_scale != ByteScale::kUndivided && !is_deep_; }
  std::uint64_t fingerprint(Index in_file) const override {
    return folder_->facts[in_file].pixel_hash;
  }
  std::string name_of(Index in_file) const override { return folder_->files[in_file].name; }
  std::string_view kind_of_names() const override { return "pictures"; }

  const std::vector<std::string>& classes() const { return folder_->subfolders; }
  Sides common_size() const;                 // Refuses pictures whose sizes differ.
  bool is_deep() const { return is_deep_; }  // Some picture has more than 8 bits.
  std::optional<io::Path> first_transparent() const;
  std::string digest() const;  // Of the pixels and their classes.

  // From now on, `read` prepares samples for `task`. Refuses a folder that does not fit it.
  void serve(const Task& task);

  Augmentation augmentation;

 private:
  void match_classes();
  template <class T>
  void prepare(io::Picture picture, std::optional<Key> variation, std::span<T> out) const;

  std::shared_ptr<const io::PictureFolder> folder_;
  bool labelled_;
  bool is_deep_;
  Task task_;
  std::vector<Index> labels_;  // By subfolder.
};

}  // namespace lockstep
