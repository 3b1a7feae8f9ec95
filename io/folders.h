#pragma once

#include <vector>

#include "io/file.h"

namespace lockstep::io {

// Whether a file or folder is one that systems and archivers leave among the user's own.
bool is_hidden(const Path& path);

// All files below a folder but the hidden ones, in no order. It follows links.
std::vector<Path> files_below(const Path& folder);

struct TextListing {
  std::vector<Path> files;            // Sorted by name.
  std::vector<std::string> left_out;  // Those that describe the data, such as README.md.
};

// A file, the files below a folder, or those that match a pattern such as books/**/*.txt.
TextListing text_files_named_by(const Path& path);

}  // namespace lockstep::io
