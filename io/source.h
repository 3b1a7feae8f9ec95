#pragma once

#include <memory>
#include <string>

#include "io/file.h"

struct z_stream_s;

namespace lockstep::io {

// Refuses what unpacks to far more than real data does, before it takes memory or time.
void check_expansion(const std::string& name, Index packed, Index unpacked);

// The bytes of a file from start to end, unpacked if it is gzipped.
class Source {
 public:
  explicit Source(const Path& path) : Source(path.string(), Mapping::of_file(path)) {}
  Source(std::string name, Mapping contents);

  const std::string& name() const { return name_; }

  // Up to `count` bytes from the current place, which does not move.
  std::string peek(Index count);
  std::string read_header(Index count);
  // Up to `count` bytes; none at the end. What has been read no longer takes memory.
  std::string read_some(Index count);

  struct Body {
    Mapping memory;
    ConstBytes bytes;
  };

  // All that is left, which the header says is `claimed` bytes. The claim is checked before any
  // memory is taken. A plain file is not copied.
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
