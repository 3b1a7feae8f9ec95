#pragma once

#include "ops/upload.h"
#include "src/data/loader.h"
#include "src/job/job.h"
#include "src/model/model.h"

namespace lockstep {

// One rank's copy of the model, with all it needs to run on that rank's device.
struct Replica {
  Replica(Device& on, Model built, const Task& for_task, const Capacity& capacity);

  void weigh_classes(const std::vector<float>& weights);

  Device& device;
  Task task;
  std::unique_ptr<Stream> stream;
  Model model;
  Loss loss;
  Loader loader;
  Upload<float> target_units;
  Upload<float> class_weights;
};

// Refuses a replica that would not fit, or says what it needs. `copies` counts the buffers of the
// parameters' size.
std::string check_replica_fits(const Job& job, const Device& device, const Model& model,
                               const Task& task, Index most_samples, int copies);

}  // namespace lockstep
