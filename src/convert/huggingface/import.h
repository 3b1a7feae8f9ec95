#pragma once

#include "io/file.h"
#include "src/job/job.h"

namespace lockstep::huggingface {

// Turns a model's folder into a checkpoint, with one tensor in memory at a time.
void import_folder(const Job& job, const io::Path& folder, const io::Path& out);

}  // namespace lockstep::huggingface
