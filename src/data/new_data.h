#pragma once

#include "src/data/dataset.h"
#include "src/data/table_settings.h"

namespace lockstep {

struct DataFiles {
  io::Path inputs;
  io::Path labels;
};

// Reads samples for an existing model. They need labels only if they are `scored` (evaluated).
std::unique_ptr<Dataset> read_new_data(const DataFiles& files, const TableSettings& tables,
                                       const std::string& text_field, const Task& task, bool scored,
                                       int threads = 1);

}  // namespace lockstep
