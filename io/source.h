#pragma once

#include <memory>
#include <string>

#include "io/file.h"

struct z_stream_s;

namespace lockstep::io {

// Refuses a compression bomb: a file that unpacks to far more than real data does.
void check_expansion(const std::string& name, Index packed, Index unpacked);

// The bytes of a file from start to end, unpacked if it is gzipped.
class Source {
 public:
  explicit Source(const Path& path) : Source(path.string(), Mapping::of_file(path)) {}
  Source(std::string name, Mapping contents);

  const std::string& name() const { return name_; }

  // Returns up to `count` bytes without advancing the read position.
  std::string peek(Index count);
  std::string read_header(Index count);
  // Reads up to `count` bytes, or none at the end, and releases the pages that it has read.
  std::string read_some(Index count);

  struct Body {
    Mapping memory;
    ConstBytes bytes;
  };

  // Reads the rest, which the header says is `claimed` bytes. That size is checked before any
  // memory is allocated. An uncompressed file is not copied.
  Body read_body(Index claimed);

 private:
  Index inflate_into(Bytes target);
  [[noreturn]] void refuse_size(Index claimed, const std::string& held) const;

  std::string name_;
  Mapping file_;
  Index position_ = 0;
  std::shared_ptr<z_stream_s> inflater_;
  bool member_ended_ = false;
  Index inflated_ = 0;
  std::string unpacked_;  // Peeked at but not yet read.
};

}  // namespace lockstep::io
