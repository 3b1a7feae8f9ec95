#pragma once

#include <map>
#include <memory>
#include <optional>

#include "src/data/corpus.h"
#include "src/model/loss.h"
#include "src/model/parameters.h"

namespace lockstep {

// What a model takes and gives. With it a checkpoint can read new data.
struct Task {
  LossKind loss = LossKind::kSoftmax;
  Shape input;
  Index outputs = 0;
  std::shared_ptr<const Vocabulary> vocabulary;  // Null unless the samples are text.
  // The model predicts a token at each place of a sample. Then a text is read as streams, one for
  // each sample of a batch, and each batch goes on where the last one ended.
  bool streams = false;

  Index labels_in_sample() const { return !takes_classes(loss) ? 0 : streams ? input.front() : 1; }
  Metric metric() const {
    return vocabulary            ? Metric::kPerplexity
           : is_regression(loss) ? Metric::kRmse
                                 : Metric::kAccuracy;
  }
};

// Where samples go, one after the other. What the task has no use for is empty.
struct SampleRoom {
  Floats inputs;
  std::span<Index> ids;
  std::span<Index> labels;
  Floats targets;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual Index size() const = 0;
  // Writes a sample to a place of the room.
  virtual void read(Index sample, const SampleRoom& room, Index place) const = 0;
  // How many predictions a sample counts as.
  virtual Index weight(Index /*sample*/) const { return 1; }
};

// Some consecutive places in an order of a data set's samples, which starts anew after each round.
struct Selection {
  const Dataset* data = nullptr;
  std::optional<Key> shuffle;
  Range places;
  Index streams = 0;  // If not 0, place p is the next sample of stream p % streams.

  Index sample_at(Index place) const {
    const Index inside = place % data->size();
    if (streams > 0)
      return piece_of({0, data->size()}, inside % streams, streams).begin + inside / streams;
    return shuffle ? Permutation(shuffle->with(place / data->size()), data->size())[inside]
                   : inside;
  }

  void read(const SampleRoom& room) const {
    for (Index i = 0; i < places.size(); ++i) data->read(sample_at(places.begin + i), room, i);
  }

  Index weight() const {
    Index total = 0;
    for (Index place = places.begin; streams > 0 && place < places.end; ++place)
      total += data->weight(sample_at(place));
    return streams > 0 ? total : places.size();
  }

  bool operator==(const Selection&) const = default;
};

}  // namespace lockstep
