#pragma once

#include "io/file.h"
#include "src/job/job.h"
#include "src/model/loss.h"

namespace lockstep {

// What the user says about a file that does not describe its own model.
struct ImportSettings {
  io::Path weights;
  std::string layers;
  std::string shape;
  LossKind loss = LossKind::kSoftmax;
  bool loss_is_given = false;
  bool divides_bytes = false;
};

// Turns a Keras file into a checkpoint, and prints its layers.
void import_keras(const Job& job, const io::Path& path, const ImportSettings& settings,
                  const io::Path& out);

}  // namespace lockstep
