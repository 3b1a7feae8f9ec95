#pragma once

#include <vector>

#include "io/file.h"

namespace lockstep::io {

struct PredictionLayout {
  Index rows = 0;
  std::vector<std::string> columns;  // The names of the classes, or of the targets.
  std::string class_column;          // Not empty if a row holds the probability of each class.
};

// Takes rows in order. The file appears whole, at `finish`, or not at all.
class PredictionWriter {
 public:
  virtual ~PredictionWriter() = default;
  virtual void add(ConstFloats rows) = 0;
  virtual void finish() = 0;
};

// The path's extension picks the format. With no path, the writer prints CSV.
std::unique_ptr<PredictionWriter> write_predictions(const Path& path, PredictionLayout layout);

}  // namespace lockstep::io
