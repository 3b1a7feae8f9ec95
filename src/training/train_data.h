#pragma once

#include <map>

#include "src/data/dataset.h"
#include "src/training/settings.h"

namespace lockstep {

// The samples of a run.
struct TrainData {
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> valid;  // These two may be null.
  std::unique_ptr<Dataset> test;
  Task task;
  std::map<std::string, std::string> digests;  // By flag, of the files that shape the run.
};

// Reads the data, and builds the model for it. Refuses the two if they do not fit each other.
Model read_data(const TrainSettings& settings, TrainData& data);

// Samples to score with a model for `task`.
std::unique_ptr<Dataset> read_scored_data(const DataFiles& files, const Task& task);

Model model_for(const std::string& text, const Task& task);

}  // namespace lockstep
