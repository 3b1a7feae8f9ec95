#pragma once

#include "io/pictures/folder.h"
#include "src/data/dataset.h"
#include "src/data/table_settings.h"

namespace lockstep {

struct DataFiles {
  io::Path inputs;
  io::Path labels;
  std::shared_ptr<const io::PictureFolder> pictures;  // Set by check_pictures, if they are such.
};

struct ReadSettings {
  TableSettings tables;
  TextFormat text;
  int threads = 1;
  std::set<std::string> flags;  // Those that the user gave for these files.
};

// Reads samples for an existing model. They need labels only if they are `scored` (evaluated).
std::unique_ptr<Dataset> read_new_data(const DataFiles& files, const ReadSettings& settings,
                                       const Task& task, bool scored);

}  // namespace lockstep
