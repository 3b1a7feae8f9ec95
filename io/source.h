#pragma once

#include <memory>
#include <string>

#include "io/file.h"

struct z_stream_s;

namespace lockstep::io {

// The bytes of a file from start to end, unpacked if it is gzipped.
class Source {
 public:
  explicit Source(const Path& path);

  const std::string& name() const { return name_; }

  // Up to `count` bytes from the current place, which does not move.
  std::string peek(Index count);
  std::string read_header(Index count);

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
  std::string unpacked_;  // Peeked at but not yet read.
};

}  // namespace lockstep::io
