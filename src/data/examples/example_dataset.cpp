#include "src/data/examples/example_dataset.h"

#include <bit>

#include "io/encoding.h"
#include "src/data/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

// Four lengths for each doubling, so about a tenth is padding.
Index planned_length(Index tokens) {
  return round_up(
      tokens,
      std::max<Index>(32, static_cast<Index>(std::bit_floor(static_cast<size_t>(tokens))) / 4));
}

}  // namespace

Index context_for(const std::vector<const Corpus*>& texts, const Task& task) {
  constexpr Index kLongestPiece = 2048;
  Index longest = 1;
  for (const Corpus* text : texts) {
    for (const Corpus::Document& document : text->documents()) {
      const Index inputs = document.tokens.size() - 1;
      longest = std::max(longest, text->has_examples() ? inputs : std::min(inputs, kLongestPiece));
    }
  }
  return std::min(planned_length(longest),
                  task.pretrained ? task.pretrained->longest_context : Index{1} << 20);
}

ExampleDataset::ExampleDataset(std::shared_ptr<const Corpus> corpus,
                               const std::vector<Range>& parts, const Task& task, bool pads)
    : corpus_(std::move(corpus)), context_(task.input.front()), pads_(pads) {
  const std::vector<Corpus::Document>& documents = corpus_->documents();
  Index long_ones = 0;
  for (const Range part : parts) {
    auto document = std::ranges::upper_bound(
        documents, part.begin, {}, [](const Corpus::Document& one) { return one.tokens.end; });
    for (; document != documents.end() && document->tokens.begin < part.end; ++document) {
      const Range inputs{std::max(part.begin, document->tokens.begin),
                         std::min(part.end, document->tokens.end) - 1};
      if (inputs.size() > context_ && corpus_->has_examples())
        refuse("example {} of {} needs a context of {}, and there is one of {}. {}",
               with_commas(document - documents.begin() + 1), corpus_->name(),
               with_commas(inputs.size()), with_commas(context_),
               task.pretrained && inputs.size() > task.pretrained->longest_context
                   ? "The model has no more positions, so shorten it or leave it out."
                   : "Raise --context, or shorten it.");
      long_ones += inputs.size() > context_ ? 1 : 0;
      for_each_piece(inputs.size(), context_, [&](Range piece) {
        Sample& sample =
            samples_.emplace_back(Sample{{inputs.begin + piece.begin, inputs.begin + piece.end}});
        for (Index at = sample.inputs.begin; at < sample.inputs.end; ++at)
          sample.counted += corpus_->is_counted(at + 1) ? 1 : 0;
      });
    }
  }
  if (samples_.empty())
    refuse("{}{} is too short: no document has two tokens.",
           parts == std::vector{Range{0, corpus_->size()}} ? "" : "a part of ", corpus_->name());
  findings = {corpus_->describe()};
  if (long_ones > 0)
    findings.push_back(
        fmt::format("  past the context of {} tokens, {} will go on in further samples",
                    with_commas(context_), count_of(long_ones, "document")));
}

Index ExampleDataset::rows(Index sample) const {
  const Index length = samples_[sample].inputs.size();
  return pads_ ? std::min(context_, planned_length(length)) : length;
}

std::set<Index> ExampleDataset::planned_lengths() const {
  std::set<Index> lengths;
  for (Index sample = 0; pads_ && sample < size(); ++sample) lengths.insert(rows(sample));
  return lengths;
}

double ExampleDataset::mean_length() const {
  double total = 0;
  for (const Sample& sample : samples_) total += static_cast<double>(sample.inputs.size());
  return total / static_cast<double>(size());
}

// Attention is causal, so padding at the end changes nothing before it.
void ExampleDataset::read(Index sample, const SampleBuffers& buffers, Index row) const {
  const Range inputs = samples_[sample].inputs;
  for (Index at = inputs.begin, end = at + rows(sample); at < end; ++at, ++row) {
    buffers.ids[row] = (*corpus_)[std::min(at, inputs.end)];
    buffers.labels[row] =
        at < inputs.end && corpus_->is_counted(at + 1) ? (*corpus_)[at + 1] : ops::kNoLabel;
  }
}

std::string ExampleDataset::show(Index sample) const {
  const Range inputs = samples_[sample].inputs;
  std::string text;
  bool inside = false;
  for (Index at = inputs.begin; at <= inputs.end; ++at) {
    const bool counts = at > inputs.begin && corpus_->is_counted(at);
    if (std::exchange(inside, counts) != counts) text += counts ? "[[" : "]]";
    text += corpus_->vocabulary()->tokenizer()->bytes_of((*corpus_)[at]);
  }
  return io::without_controls(text + (inside ? "]]" : ""));
}

}  // namespace lockstep
