#pragma once

#include "src/data/dataset.h"

namespace lockstep {

// Some of a file's samples, in some order. Copies share the list.
class Subset {
 public:
  explicit Subset(Index samples) : size_(samples) {}  // All of them.
  explicit Subset(std::vector<Index> samples)
      : size_(std::ssize(samples)),
        samples_(std::make_shared<std::vector<Index>>(std::move(samples))) {}

  Index size() const { return size_; }
  Index in_file(Index sample) const { return samples_ ? (*samples_)[sample] : sample; }

 private:
  Index size_;
  std::shared_ptr<const std::vector<Index>> samples_;
};

// A data set of separate samples, which can be split. These functions count all of the file's.
class SampleFile : public Dataset {
 public:
  Index size() const override { return subset.size(); }
  // A hash of a sample's inputs, whatever their place, their label and the file's format.
  virtual std::uint64_t fingerprint(Index in_file) const = 0;
  // How the user finds a sample, and what such names are.
  virtual std::string name_of(Index in_file) const = 0;
  virtual std::string_view kind_of_names() const = 0;
  // A hash of what it shares with the samples that must stay on its side of a split, if any do.
  virtual std::optional<std::uint64_t> group_of(Index /*in_file*/) const { return {}; }
  virtual Index samples_in_block() const { return 0; }  // Of a large chunked array.

  Subset subset{0};
};

}  // namespace lockstep
