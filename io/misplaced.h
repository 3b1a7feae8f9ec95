#pragma once

#include "io/file.h"

namespace lockstep::io {

// Says what a path is and what to do instead, if it is something that people may well bring but
// that Lockstep cannot read: a picture, a folder of pictures, or another framework's model. Else
// empty.
std::string describe_misplaced(const Path& path);

bool is_huggingface_folder(const Path& path);

// Whether this is a picture, or a folder that is meant to hold them.
bool holds_pictures(const Path& path);

}  // namespace lockstep::io
