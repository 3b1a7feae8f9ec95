#pragma once

#include <map>

#include "src/data/dataset.h"
#include "src/training/settings.h"

namespace lockstep {

// The samples of a run.
struct TrainData {
  explicit TrainData(const TrainSettings& settings);

  // Widens the task to the classes that the model has, and refuses data that does not fit it.
  void fit_to(const Shape& model_output);

  Dataset train;
  std::optional<Dataset> valid;
  std::optional<Dataset> test;
  Task task;
  std::map<std::string, std::string> digests;  // By flag, of the files that shape the run.
};

}  // namespace lockstep
