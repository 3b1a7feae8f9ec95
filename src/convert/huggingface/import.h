#pragma once

#include "io/file.h"
#include "src/job/job.h"

namespace lockstep::huggingface {

// Turns a model's folder into a checkpoint, with one tensor in memory at a time. An adapter is
// merged into its model, which lies beside it, or in `base`.
void import_folder(const Job& job, const io::Path& given, const io::Path& base,
                   const io::Path& out);

}  // namespace lockstep::huggingface
