#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "src/data/corpus.h"
#include "src/data/task.h"

namespace lockstep {

// Whole numbers that make more classes than this may well be amounts.
constexpr Index kFewClasses = 20;

// Classes are numbered with few gaps. `span` is how many whole numbers their range holds.
constexpr bool look_like_amounts(Index different, double span) {
  return different > kFewClasses && static_cast<double>(different) < 0.9 * span;
}

// The host buffers of a batch, filled sample after sample. Those that are not needed are empty.
struct SampleBuffers {
  Floats inputs;
  std::span<Index> ids;
  std::span<Index> labels;
  Floats targets;
  std::optional<Key> variation;   // The current sample's augmentation key, in training.
  std::span<std::uint8_t> bytes;  // Replaces `inputs` with the raw uint8 values.
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual Index size() const = 0;
  // Writes a sample to the given row of the batch.
  virtual void read(Index sample, const SampleBuffers& buffers, Index row) const = 0;
  // The class of a sample, where the samples have classes. Cheaper than `read`.
  virtual Index label_of(Index /*sample*/) const { return ops::kNoLabel; }
  // If true, samples are read on other threads even where the model runs on the CPU.
  virtual bool is_slow_to_read() const { return false; }
  // The file that each sample is, where samples are files.
  virtual std::vector<std::string> file_names() const { return {}; }
  virtual bool has_bytes() const { return false; }  // It can fill SampleBuffers::bytes.
  // How many predictions a sample counts as.
  virtual Index weight(Index /*sample*/) const { return 1; }
  // If true, samples have lengths of their own, and a row of the batch is one token.
  virtual bool is_packed() const { return false; }
  virtual Index rows(Index /*sample*/) const { return 1; }
  virtual std::set<Index> planned_lengths() const { return {}; }  // For the libraries of a GPU.

  // The arrays that go on being read from their files, which another program could change.
  virtual std::vector<const io::Array*> arrays() const { return {}; }

  std::vector<std::string> findings;  // What was inferred about its file, for the user.
};

// A range of positions in the order of a data set's samples, which starts anew each epoch.
struct Selection {
  const Dataset* data = nullptr;
  std::optional<Key> shuffle;
  Range indices;
  Index streams = 0;  // If not 0, position p is the next sample of stream p % streams.

  Index sample_at(Index position) const {
    const Index inside = position % data->size();
    if (streams > 0)
      return piece_of({0, data->size()}, inside % streams, streams).begin + inside / streams;
    return shuffle ? Permutation(shuffle->with(position / data->size()), data->size())[inside]
                   : inside;
  }

  void read(const SampleBuffers& buffers) const { read(buffers, indices); }

  // Reads only `some` of the positions. `buffers` is still that of the whole selection.
  void read(SampleBuffers buffers, Range some) const {
    Index row = rows({indices.begin, some.begin});
    for (Index position = some.begin; position < some.end; ++position) {
      if (shuffle) buffers.variation = shuffle->with(-2 - position);  // Epochs use 0 and up.
      const Index sample = sample_at(position);
      data->read(sample, buffers, row);
      row += data->rows(sample);
    }
  }

  Index rows(Range some) const {
    if (some.empty() || !data->is_packed()) return some.size();
    Index total = 0;
    for (Index position = some.begin; position < some.end; ++position)
      total += data->rows(sample_at(position));
    return total;
  }

  Index weight() const {
    Index total = 0;
    for (Index position = indices.begin; position < indices.end; ++position)
      total += data->weight(sample_at(position));
    return total;
  }

  bool operator==(const Selection&) const = default;
};

}  // namespace lockstep
