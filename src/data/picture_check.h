#pragma once

#include "src/data/new_data.h"
#include "src/job/job.h"

namespace lockstep {

// If the files are pictures, lists them in `files.pictures`, and decodes each once. All ranks call
// it, and share the work. It refuses damaged ones by name. If they are `labelled`, each subfolder
// is a class.
void check_pictures(const Job& job, DataFiles& files, bool labelled, int threads);

}  // namespace lockstep
