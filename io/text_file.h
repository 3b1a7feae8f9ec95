#pragma once

#include <functional>
#include <vector>

#include "io/file.h"

namespace lockstep::io {

// A file; the files in a folder; or those that match a pattern such as books/*.txt. Sorted by name.
std::vector<Path> files_named_by(const Path& path);

// Hands over a UTF-8 text in pieces, unpacked, without a byte-order mark, and with every line end
// as \n. Refuses anything else, and says what it seems to be.
void read_text(const Path& path, const std::function<void(std::string_view)>& take);
// The same at once, for a file that may have at most so many bytes.
std::string read_whole_text(const Path& path, Index most);

}  // namespace lockstep::io
