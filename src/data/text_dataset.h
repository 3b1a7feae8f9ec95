#pragma once

#include "src/data/dataset.h"

namespace lockstep {

// Parts of a text, joined. Each of their tokens is predicted once, from those before it.
class TextDataset : public Dataset {
 public:
  // Refuses parts that together are shorter than the context.
  TextDataset(std::shared_ptr<const Corpus> corpus, std::vector<Range> parts, const Task& task);

  Index size() const override { return ceil_div(starts_.back(), labels_); }
  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index weight(Index sample) const override {
    return std::min(labels_, starts_.back() - sample * labels_);
  }
  std::vector<const io::Array*> arrays() const override { return corpus_->arrays(); }

 private:
  // Positions outside the parts get `outside`.
  void copy_tokens(Index first, Index outside, std::span<Index> out) const;

  std::shared_ptr<const Corpus> corpus_;
  std::vector<Range> parts_;
  std::vector<Index> starts_{0};  // Of each part once they are joined, and their end.
  Index context_;
  Index labels_;  // Labels in a sample: one, or one for each position.
};

}  // namespace lockstep
