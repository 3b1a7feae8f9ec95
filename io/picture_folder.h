#pragma once

#include <vector>

#include "io/file.h"
#include "io/picture.h"

namespace lockstep::io {

// The JPEG and PNG files below a folder, in the order of their names. A single picture will do too.
struct PictureFolder {
  struct File {
    std::string name;  // Relative to the folder.
    Index bytes = 0;
    Index subfolder = -1;  // The topmost that it lies in, if any.
  };

  // With `needs_subfolder`, pictures that lie in none are left out.
  PictureFolder(const Path& path, bool needs_subfolder);

  std::string contents(Index file) const;  // Fails if the file has changed its size.
  Picture decode(Index file) const;

  Path root;
  std::vector<File> files;
  std::vector<std::string> subfolders;  // Those that hold pictures.
  std::vector<std::string> left_out;    // The other files, but for hidden ones.
};

// Whether a file or folder is one that systems and archivers leave among the user's own.
bool is_hidden(const Path& path);

}  // namespace lockstep::io
