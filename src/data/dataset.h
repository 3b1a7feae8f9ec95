#pragma once

#include <map>
#include <memory>
#include <optional>

#include "src/data/corpus.h"
#include "src/data/task.h"

namespace lockstep {

// Where samples go, one after the other. What is not wanted is empty.
struct SampleRoom {
  Floats inputs;
  std::span<Index> ids;
  std::span<Index> labels;
  Floats targets;
  std::optional<Key> variation;   // For the sample at hand, if it is to be trained on.
  std::span<std::uint8_t> bytes;  // In place of `inputs`: as they are stored, and not normalised.
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual Index size() const = 0;
  // Writes a sample to a place of the room.
  virtual void read(Index sample, const SampleRoom& room, Index place) const = 0;
  virtual bool has_bytes() const { return false; }  // It can fill SampleRoom::bytes.
  // Its samples come in blocks, so only one thread at a time may read them, in their order.
  virtual bool is_read_in_order() const { return false; }
  // How many predictions a sample counts as.
  virtual Index weight(Index /*sample*/) const { return 1; }
  // The sample at a place of a random order.
  virtual Index shuffled(Key key, Index place) const { return Permutation(key, size())[place]; }
  // Says that reading goes on from this place of that order, or with no key of the plain one.
  virtual void expect(std::optional<Key> /*key*/, Index /*place*/) const {}

  std::vector<std::string> findings;  // What was inferred about its file, for the user.
};

// Some consecutive places in an order of a data set's samples, which starts anew after each round.
struct Selection {
  const Dataset* data = nullptr;
  std::optional<Key> shuffle;
  Range places;
  Index streams = 0;  // If not 0, place p is the next sample of stream p % streams.

  std::optional<Key> order_at(Index place) const {
    return shuffle ? std::optional(shuffle->with(place / data->size())) : std::nullopt;
  }

  Index sample_at(Index place) const {
    const Index inside = place % data->size();
    if (streams > 0)
      return piece_of({0, data->size()}, inside % streams, streams).begin + inside / streams;
    const std::optional<Key> order = order_at(place);
    return order ? data->shuffled(*order, inside) : inside;
  }

  void read(const SampleRoom& room) const { read(room, places); }

  // Only `some` of its places. The room is that of all of them.
  void read(SampleRoom room, Range some) const {
    for (Index place = some.begin; place < some.end; ++place) {
      if (shuffle) room.variation = shuffle->with(-2 - place);  // Rounds have the labels from 0 up.
      data->expect(order_at(place), place % data->size());
      data->read(sample_at(place), room, place - places.begin);
    }
  }

  Index weight() const {
    Index total = 0;
    for (Index place = places.begin; place < places.end; ++place)
      total += data->weight(sample_at(place));
    return total;
  }

  bool operator==(const Selection&) const = default;
};

}  // namespace lockstep
