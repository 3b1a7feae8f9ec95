#pragma once

#include "io/pictures/folder.h"
#include "src/data/dataset.h"
#include "src/data/table_settings.h"

namespace lockstep {

struct DataFiles {
  io::Path inputs;
  io::Path labels;
  std::shared_ptr<const io::PictureFolder> pictures;  // Set by check_pictures, if they are such.
  std::shared_ptr<const Examples> examples;           // Set by read_examples, likewise.
};

struct ReadSettings {
  TableSettings tables;
  TextFormat text;
  int threads = 1;
  std::set<std::string> flags;  // Those that the user gave for these files.
  bool keeps_documents_apart = false;
  bool pads = false;  // As in ExampleDataset.
};

// Reads samples for an existing model that is not of text. They need labels only if they are
// `scored` (evaluated).
std::unique_ptr<Dataset> read_new_data(const DataFiles& files, const ReadSettings& settings,
                                       const Task& task, bool scored);

// The same for a language model. If it `fits_context`, that of the task becomes what the text
// needs.
std::unique_ptr<Dataset> read_new_text(const DataFiles& files, const ReadSettings& settings,
                                       Task& task, bool fits_context);

}  // namespace lockstep
