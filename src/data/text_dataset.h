#pragma once

#include "src/data/dataset.h"

namespace lockstep {

// Part of a text. Each of its tokens is predicted once, from those before it.
class TextDataset : public Dataset {
 public:
  // Refuses a part that is shorter than the context.
  TextDataset(std::shared_ptr<const Corpus> corpus, Range part, const Task& task);

  Index size() const override { return ceil_div(part_.size(), labels_); }
  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index weight(Index sample) const override {
    return std::min(labels_, part_.size() - sample * labels_);
  }
  std::vector<const io::Array*> arrays() const override {
    if (corpus_->mapped() == nullptr) return {};
    return {corpus_->mapped()};
  }

 private:
  std::shared_ptr<const Corpus> corpus_;
  Range part_;
  Index context_;
  Index labels_;  // Labels in a sample: one, or one for each position.
};

}  // namespace lockstep
