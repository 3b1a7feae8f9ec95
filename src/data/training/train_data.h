#pragma once

#include <map>

#include "src/data/trained_on.h"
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
  std::string example;                // One with its mask, if the samples are examples.
  std::string held_out;               // A list for the user, if any training samples are.
  std::vector<TrainedOn> trained_on;  // The earlier stages, and this one.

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
  bool draws_epochs = false;  // An epoch is a random part of the samples.
  int threads = 1;
  std::optional<InheritedTask> inherited;
  const Task* resumed = nullptr;      // That of the run's checkpoint.
  std::vector<TrainedOn> trained_on;  // What the weights have seen before.
  bool has_default_loss = false;
  bool refuses_seen_samples = false;  // Where no others can be held out.
  bool is_for_gpu = false;
};

// Every rank calls it first. `start` is the task of the model that the run starts from, if any.
// `prefers_text` is as in ExampleSettings.
void prepare_examples(const Job& job, DataSettings& files, const Task* start, bool prefers_text);

// Reads the data, and builds the model for it. Refuses the two if they do not fit each other.
Model read_data(const DataRequest& request, TrainData& data);

}  // namespace lockstep
