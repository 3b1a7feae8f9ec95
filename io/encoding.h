#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ops/base/types.h"

namespace lockstep::io {

// "UTF-16LE" and the like, if a text that starts so has characters of several bytes. Else empty.
std::string_view wide_encoding(std::string_view start);

// Turns a text into UTF-8, piece by piece.
class Decoder {
 public:
  explicit Decoder(std::string_view encoding);

  // Nothing, if the text is not in that encoding. A character may span two pieces.
  std::optional<std::string> decode(std::string_view piece);
  bool is_complete() const { return pending_.empty(); }

 private:
  std::shared_ptr<void> converter_;
  std::string pending_;
};

// Follows the table of well-formed sequences in the Unicode standard, section 3.9.
class Utf8Check {
 public:
  bool takes(unsigned char byte);
  bool is_complete() const { return missing_ == 0; }

 private:
  int missing_ = 0;
  int least_ = 0;
  int most_ = 0;
};

bool is_utf8(std::string_view text);

// For text in UTF-8 or Windows-1252.
std::string as_utf8(std::string_view text);

// In lower case, for comparing names. The text must be UTF-8.
std::string folded(std::string_view text);

}  // namespace lockstep::io
