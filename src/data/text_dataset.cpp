#include "src/data/text_dataset.h"

#include "ops/base/error.h"

namespace lockstep {

TextDataset::TextDataset(std::shared_ptr<const Corpus> corpus, std::vector<Range> parts,
                         const Task& task)
    : corpus_(std::move(corpus)),
      parts_(std::move(parts)),
      context_(task.input.front()),
      labels_(task.labels_in_sample()) {
  for (const Range part : parts_) starts_.push_back(starts_.back() + part.size());
  findings = {corpus_->describe()};
  // A published model may have a context far longer than the text that it is asked about.
  const bool may_be_short =
      task.every_position && (task.pretrained || task.vocabulary->tokenizer());
  if (starts_.back() > context_ || may_be_short) return;
  refuse(
      "{}{} is too short: it has {}, and the context alone is {}.{}",
      starts_.back() < corpus_->size() ? "a part of " : "", corpus_->name(),
      count_of(starts_.back(), "token"), context_,
      starts_.back() < corpus_->size() ? " --valid-split and --valid-size count its tokens." : "");
}

void TextDataset::copy_tokens(Index first, Index outside, std::span<Index> out) const {
  size_t part = std::ranges::upper_bound(starts_, std::max<Index>(0, first)) - starts_.begin() - 1;
  for (Index at = first; Index & token : out) {
    while (part < parts_.size() && at >= starts_[part + 1]) ++part;
    token = at < 0 || part == parts_.size() ? outside
                                            : (*corpus_)[parts_[part].begin + at - starts_[part]];
    ++at;
  }
}

void TextDataset::read(Index sample, const SampleBuffers& buffers, Index row) const {
  copy_tokens((sample + 1) * labels_ - 1 - context_, corpus_->vocabulary()->start(),
              buffers.ids.subspan(row * context_, context_));
  copy_tokens(sample * labels_, ops::kNoLabel, buffers.labels.subspan(row * labels_, labels_));
}

}  // namespace lockstep
