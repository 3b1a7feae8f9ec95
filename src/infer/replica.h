#pragma once

#include "src/data/loader.h"
#include "src/job/job.h"
#include "src/model/model.h"

namespace lockstep {

// One rank's copy of the model, with all it needs to run on that rank's device.
struct Replica {
  Replica(Device& on, Model built, Task for_task, const Capacity& capacity)
      : device(on),
        task(std::move(for_task)),
        stream(device.make_stream()),
        model(std::move(built)),
        loader(device, *stream, task, capacity.samples) {
    model.allocate(device, *stream, capacity);
  }

  Device& device;
  Task task;
  std::unique_ptr<Stream> stream;
  Model model;
  Loader loader;
};

}  // namespace lockstep
