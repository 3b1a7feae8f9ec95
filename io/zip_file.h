#pragma once

#include <vector>

#include "io/file.h"

struct zip;

namespace lockstep::io {

// An archive, such as a .npz or a .keras file.
class ZipFile {
 public:
  explicit ZipFile(const Path& path);

  std::vector<std::string> members() const;
  Mapping unpack(const std::string& member) const;

 private:
  Path path_;
  std::shared_ptr<zip> archive_;
};

}  // namespace lockstep::io
