#pragma once

#include "io/checkpoint.h"

namespace lockstep::huggingface {

// Refuses a folder that holds anything, unless that is an earlier export.
void check_export_folder(const io::Path& folder);

// With no type, imported tensors keep theirs, and trained ones stay fp32. Returns notes for the
// user.
std::vector<std::string> export_folder(const io::Checkpoint& checkpoint, std::string_view type,
                                       const io::Path& folder);

}  // namespace lockstep::huggingface
