#pragma once

#include <functional>
#include <optional>

#include "src/model/loss.h"
#include "src/model/parameters.h"

namespace lockstep {

// Called when a sparse table's gradient is final, or the flat gradient up to this parameter's end.
using GradientReady = std::function<void(const Parameter&)>;

// What decides the shapes of a pass's ops.
struct PassShape {
  Index samples = 0;
  bool training = false;
  bool accumulate = false;
  Index length = 0;  // If set, the one sample is an example of so many positions.

  auto operator<=>(const PassShape&) const = default;
};

// One forward, and perhaps backward, pass of a micro-batch through the model.
struct Pass {
  using Watcher = std::function<void(const std::string&, ConstTensor)>;

  Stream& stream;
  Index samples = 0;
  bool training = false;
  Key key;                       // This step's random key, for dropout.
  Index first_sample = 0;        // The index of its first sample in the global batch.
  bool accumulate = false;       // Add to the parameters' gradients, in place of replacing them.
  GradientReady gradient_ready;  // May be empty.
  Tokens tokens;
  // For the loss, all on the device. It adds to `totals`, and without them it does nothing.
  ConstIndices labels;
  ConstTensor targets;
  LossTotals* totals = nullptr;
  // Set while the output layer and the loss work on only these rows of the micro-batch.
  std::optional<Range> chunk;
  bool continues = false;    // Each sample continues the same row of the previous batch.
  float gradient_scale = 1;  // Scales the gradient of the loss.
  // If set, the samples are single tokens of one text, from this position on. Attention finds the
  // earlier ones in its cache.
  std::optional<Index> position;
  // If set, it is called with the name and value of each layer's output and of each gradient.
  Watcher probe;
  // If set, it is called with each layer's name and input.
  Watcher watch_input;
  // If set, the samples are examples of their own lengths, packed end to end: these are their rows.
  // There may then be more samples than the capacity, but no more rows.
  std::span<const Range> segments;

  // The rows of a tensor that has so many for a sample that fills the context.
  Index rows(Index of_a_sample, Index context) const {
    return segments.empty() ? samples * of_a_sample : of_a_sample / context * segments.back().end;
  }
  // Calls visit(rows, length) for each run of sequences of one length.
  template <class Visit>
  void for_each_run(Index context, const Visit& visit) const {
    if (segments.empty()) visit(Range{0, samples * context}, context);
    for (const Range segment : segments) visit(segment, segment.size());
  }

  void take(const Batch& batch) {
    samples = batch.samples;
    tokens = batch.tokens;
    labels = batch.labels;
    targets = batch.targets;
    segments = batch.segments;
  }
};

}  // namespace lockstep
