#pragma once

#include <vector>

#include "io/output_guard.h"

namespace lockstep::io {

struct PredictionLayout {
  Index rows = 0;
  std::vector<std::string> columns;  // The names of the classes, or of the targets.
  std::string class_column;          // Not empty if a row holds the probability of each class.
  std::vector<bool> needs_double;    // By column, if not empty: fp32 would lose its digits in text.

  struct Kept {
    std::string name;
    std::vector<std::string> cells;  // One for each row.
  };
  std::vector<Kept> kept;  // Text that goes before the predictions, such as ids.
};

// Takes rows in order. The file appears whole, at `finish`, or not at all.
class PredictionWriter {
 public:
  virtual ~PredictionWriter() = default;
  virtual void add(std::span<const double> rows) = 0;
  virtual void finish() = 0;
};

// Recognises earlier predictions by a mark in their header. CSV has no room for one, so a hidden
// file beside it has its digest.
OutputKind predictions_kind();

bool has_room_for_text(const Path& path);  // A .npy file has none.

// The path's extension picks the format. With no path, the writer prints CSV.
std::unique_ptr<PredictionWriter> write_predictions(const Path& path, PredictionLayout layout);

}  // namespace lockstep::io
