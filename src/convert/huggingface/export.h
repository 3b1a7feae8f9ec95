#pragma once

#include "src/checkpoint/saved_model.h"
#include "src/convert/huggingface/architecture.h"

namespace lockstep::huggingface {

// Refuses a folder that holds anything, unless that is an earlier export of such `weights`.
void check_export_folder(const io::Path& folder, const char* weights);
void make_export_folder(const io::Path& folder);

// Refuses a model that is of none of the families, and says where it departs from them.
Architecture architecture_of(const io::Checkpoint& checkpoint, const SavedModel& saved);

// With no type, imported tensors keep theirs, and trained ones stay fp32. Returns notes for the
// user.
std::vector<std::string> export_folder(const io::Checkpoint& checkpoint, std::string_view type,
                                       const io::Path& folder);

}  // namespace lockstep::huggingface
