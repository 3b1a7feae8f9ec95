#pragma once

#include <vector>

#include "io/file.h"
#include "io/pictures/picture.h"

namespace lockstep::io {

// What decoding a picture has shown.
struct PictureFacts {
  std::uint64_t file_hash = 0;
  std::uint64_t pixel_hash = 0;  // The same in any lossless format.
  std::int32_t height = 0;
  std::int32_t width = 0;
  bool has_alpha = false;
  bool is_deep = false;
};

// The pictures below a folder, in the order of their names. A single picture will do too.
struct PictureFolder {
  struct File {
    std::string name;      // Relative to the folder.
    Index subfolder = -1;  // The topmost that it lies in, if any.
  };

  // With `needs_subfolder`, it refuses a picture that lies in none.
  PictureFolder(const Path& path, bool needs_subfolder);

  PictureFacts examine(Index file) const;
  Picture decode(Index file) const;  // Refuses a file that no longer has its `facts`.

  Path root;
  std::vector<File> files;
  std::vector<PictureFacts> facts;      // Of each file. The caller fills them in.
  std::vector<std::string> subfolders;  // Those that hold pictures, with their accents composed.
  std::vector<std::string> left_out;    // The other files, but for hidden ones.
};

}  // namespace lockstep::io
