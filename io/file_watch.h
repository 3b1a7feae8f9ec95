#pragma once

#include <utility>

#include "io/file.h"

namespace lockstep::io {

// Notices when another program changes a file that is mapped. While it exists, reading pages that
// were cut off gives zeros and not a bus error.
class FileWatch {
 public:
  FileWatch(const Descriptor& file, Bytes pages);
  ~FileWatch();

  // The file's size and the time of its last change. A touch changes it too.
  std::pair<Index, Index> stamp() const;
  // The same for all processes of a host that have this file open, until it is changed.
  std::string identity() const;
  // Whether the file is shorter than the mapping, or has been so during a read.
  bool was_cut() const;

  struct Guarded;

 private:
  Descriptor file_;
  Index size_;
  Guarded* guarded_;
};

}  // namespace lockstep::io
