#pragma once

#include <functional>

#include "io/source.h"

namespace lockstep::io {

// What to tell the user about a data file that is not UTF-8.
constexpr std::string_view kOnEncoding =
    "Give its --encoding, such as windows-1252, windows-1251, shift_jis or utf-16le.";

// A file's text as UTF-8, piece by piece. Its encoding is the one that a byte-order mark states, or
// else the given one, or else UTF-8. Nothing is guessed.
class TextReader {
 public:
  // `wanted` names the kind of file, and `advice` ends the refusal of one in another encoding.
  TextReader(Source source, std::string encoding, std::string_view wanted, std::string advice);

  const std::string& name() const { return source_.name(); }
  const std::string& encoding() const { return encoding_; }  // Empty for UTF-8.

  std::string next();  // Whole characters. Empty at the end.
  bool has_ended() { return source_.peek(1).empty(); }

 private:
  std::string take_decoded();

  Source source_;
  std::string encoding_;
  std::string advice_;
  std::shared_ptr<void> converter_;
  std::string undecoded_;
  Index line_ = 1;
  bool is_at_start_ = true;
};

// Whether a file's start has characters beyond ASCII, all of them in UTF-8. No other encoding does
// that by chance.
bool starts_as_utf8(const Path& path);

TextReader open_text(const Path& path, const std::string& encoding);  // For a data file.

// Hands over the text of a data file in pieces, unpacked, and with every line end as \n.
void read_text(const Path& path, const std::string& encoding,
               const std::function<void(std::string_view)>& take);
// The same at once, for a file of settings that may have at most so many bytes.
std::string read_whole_text(const Path& path, Index most);

}  // namespace lockstep::io
