#pragma once

#include "io/array.h"
#include "src/data/dataset.h"

namespace lockstep {

// Samples with their labels or targets. Copies and subsets share the files.
class ArrayDataset : public Dataset {
 public:
  // Refuses labels that do not match the samples or do not suit the loss.
  ArrayDataset(const io::Path& inputs, const io::Path& labels, LossKind loss);

  Index size() const override { return part_.size(); }
  void read(Index sample, const SampleRoom& room, Index place) const override;

  const io::Array& inputs() const { return files_->inputs; }
  const io::Array& labels() const { return files_->labels; }

  // The least that a model must be able to do for these files.
  const Task& task() const { return task_; }
  // Refuses files that a model for `task` cannot take.
  void check_fits(const Task& task) const;

  // Part of a keyed random order of all samples.
  ArrayDataset shuffled_part(Key key, Range part) const;

 private:
  struct Files {
    io::Array inputs;
    io::Array labels;
  };

  Index in_file(Index sample) const { return order_ ? (*order_)[part_.begin + sample] : sample; }
  void read_targets(Index sample, Floats out) const;
  Index label(Index sample) const;
  void check_labels(Index classes) const;
  void check_probabilities() const;

  std::shared_ptr<const Files> files_;
  Task task_;
  std::optional<Permutation> order_;
  Range part_;
};

}  // namespace lockstep
