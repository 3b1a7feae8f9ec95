#pragma once

#include <cstdint>

#include "io/output_guard.h"

namespace lockstep::io {

// Writes token ids to a .npy file as they come. It appears whole or not at all.
class TokenWriter {
 public:
  TokenWriter(const Path& path, Index vocabulary, std::string tokenizer);

  // The mark of the tokenizer that a file was written with. Empty if it has none.
  static std::string tokenizer_of(const Path& path);
  static OutputKind kind();
  void add(std::span<const std::uint32_t> ids);
  Index size() const { return size_; }
  void finish();

 private:
  void write_header() const;

  Path path_;
  std::string tokenizer_;
  bool is_narrow_;  // The ids fit in 16 bits.
  PendingFile pending_;
  Descriptor file_;
  Index size_ = 0;
};

}  // namespace lockstep::io
