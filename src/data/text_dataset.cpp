#include "src/data/text_dataset.h"

#include "ops/base/error.h"

namespace lockstep {

TextDataset::TextDataset(std::shared_ptr<const Corpus> corpus, Range part, const Task& task)
    : corpus_(std::move(corpus)),
      part_(part),
      context_(task.input.front()),
      labels_(task.labels_in_sample()) {
  findings = {corpus_->describe()};
  // A published model may have a context far longer than the text that it is asked about.
  const bool may_be_short =
      task.every_position && (task.pretrained || task.vocabulary->tokenizer());
  if (part.size() > context_ || may_be_short) return;
  refuse("{}{} is too short: it has {}, and the context alone is {}.",
         part.size() < corpus_->size() ? "a part of " : "", corpus_->name(),
         count_of(part.size(), "token"), context_);
}

void TextDataset::read(Index sample, const SampleBuffers& buffers, Index row) const {
  const Index first_label = part_.begin + sample * labels_;
  const Index first_id = first_label + labels_ - 1 - context_;
  const auto token = [&](Index at, Index outside) {
    return at >= part_.begin && at < part_.end ? (*corpus_)[at] : outside;
  };
  for (Index i = 0; i < context_; ++i)
    buffers.ids[row * context_ + i] = token(first_id + i, corpus_->vocabulary()->start());
  for (Index i = 0; i < labels_; ++i)
    buffers.labels[row * labels_ + i] = token(first_label + i, ops::kNoLabel);
}

}  // namespace lockstep
