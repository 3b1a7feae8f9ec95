#pragma once

#include <map>

#include "src/data/training/data_settings.h"

namespace lockstep {

// The samples of a run.
struct TrainData {
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> valid;  // These two may be null.
  std::unique_ptr<Dataset> test;
  Task task;
  std::map<std::string, std::string> digests;  // By flag, of the files that shape the run.
  std::vector<float> class_weights;            // May be empty.
  std::vector<std::string> findings;

  std::vector<const io::Array*> arrays() const;  // As in Dataset, of all three.
};

// The task of the model that a run starts from. Data must reach its weights in the same form.
struct InheritedTask {
  Task task;
  bool keeps_outputs = true;
};

struct DataRequest {
  const DataSettings& files;
  std::string model;
  LossKind loss;
  Key split_key;
  bool draws_epochs = false;         // An epoch is a random part of the samples.
  bool checks_every_sample = false;  // Even where that takes long.
  int threads = 1;
  std::optional<InheritedTask> inherited;
  std::shared_ptr<const Tokenizer> saved_tokenizer;  // That of the run which is resumed.
};

// Reads the data, and builds the model for it. Refuses the two if they do not fit each other.
Model read_data(const DataRequest& request, TrainData& data);

}  // namespace lockstep
