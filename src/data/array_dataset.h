#pragma once

#include "io/array.h"
#include "src/data/images.h"
#include "src/data/subset.h"

namespace lockstep {

// Samples with their labels or targets. Copies and subsets share the files.
class ArrayDataset : public SampleFile {
 public:
  // Refuses labels that do not match the samples or do not suit the loss. `labels` may be empty.
  // Without them, the `input` of the model shows which axis of a MATLAB array has the samples.
  ArrayDataset(const io::Path& inputs, const io::Path& labels, LossKind loss,
               const ArrayOptions& options = {}, const Shape& input = {});

  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index label_of(Index sample) const override { return class_of(subset.in_file(sample)); }
  bool has_bytes() const override;
  std::uint64_t fingerprint(Index in_file) const override;
  std::string name_of(Index in_file) const override { return std::to_string(in_file); }
  std::string_view kind_of_names() const override { return "samples, counting from 0"; }
  Index samples_in_block() const override;

  std::vector<const io::Array*> arrays() const override;

  const io::Array& inputs() const { return files_->inputs; }
  const io::Array& labels() const { return files_->labels.value(); }

  // The input shape and the smallest number of outputs that these files need.
  const Task& least_task() const { return least_; }
  bool has_amounts() const {
    return look_like_amounts(classes_seen_, static_cast<double>(least_.outputs));
  }
  double largest_input() const {
    return std::max(inputs().spread().most, -inputs().spread().least) / divisor_;
  }
  // From now on, `read` prepares samples for `task`. Refuses files that do not fit it.
  void serve(const Task& task);

  Augmentation augmentation;

 private:
  struct Files {
    io::Array inputs;
    std::optional<io::Array> labels;
  };

  static std::shared_ptr<const Files> load(const io::Path& inputs, const io::Path& labels,
                                           const ArrayOptions& options, const Shape& input);
  template <class T>
  void read_inputs(Index sample, std::optional<Key> variation, std::span<T> out) const;
  void read_targets(Index sample, Floats out) const;
  Index class_of(Index sample) const;
  Index count_classes(Index most);
  void choose_divisor(const Task& task);
  void describe();
  void check_probabilities() const;
  void check_ids(Index limit) const;

  std::shared_ptr<const Files> files_;
  Task least_;
  Task task_;
  Shape image_;              // Of a sample before it is cropped, with the channels last.
  bool transposes_ = false;  // The file has the channels first.
  float divisor_ = 1;
  bool divides_targets_ = false;
  Index classes_seen_ = 0;
};

// How a model that is trained on this array gets its values from 0 to 255.
ByteScale byte_scale_of(const io::Array& array);

// Whether two shapes differ only in axes of length one.
bool is_alike(Shape one, Shape other);

}  // namespace lockstep
