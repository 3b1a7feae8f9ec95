#pragma once

#include "src/data/dataset.h"

namespace lockstep {

// The context that holds each example of these texts whole, or each document up to 2,048 tokens.
Index context_for(const std::vector<const Corpus*>& texts, const Task& task);

// Examples or documents that never see each other. Each takes only its own length in a pass.
class ExampleDataset : public Dataset {
 public:
  // Takes what `parts` has of each document. One that is longer than the context goes on in further
  // samples, and such an example is refused. A GPU needs a plan for each length, so there it
  // `pads`.
  ExampleDataset(std::shared_ptr<const Corpus> corpus, const std::vector<Range>& parts,
                 const Task& task, bool pads);

  Index size() const override { return std::ssize(samples_); }
  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index weight(Index sample) const override { return samples_[sample].counted; }
  bool is_packed() const override { return true; }
  Index rows(Index sample) const override;
  std::set<Index> planned_lengths() const override;
  std::vector<const io::Array*> arrays() const override { return corpus_->arrays(); }

  double mean_length() const;
  std::string show(Index sample) const;  // For the user, with what the loss covers in brackets.

 private:
  struct Sample {
    Range inputs;  // Its labels lie one further.
    Index counted = 0;
  };

  std::shared_ptr<const Corpus> corpus_;
  std::vector<Sample> samples_;
  Index context_;
  bool pads_;
};

}  // namespace lockstep
