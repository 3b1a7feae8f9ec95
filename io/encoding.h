#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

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

// How many bytes at the start of the text are whole, well-formed characters of UTF-8.
size_t utf8_prefix(std::string_view text);

// A cell or a name from a table, which may be in UTF-8 or Windows-1252.
std::string as_utf8(std::string_view text);

// In lower case and with accents composed, for comparing names. The text must be UTF-8.
std::string folded(std::string_view text);

// The text in the Unicode normal form of that name: NFC, NFD, NFKC or NFKD.
std::string normalized(std::string_view text, std::string_view form);

// Takes the first character off a text in UTF-8, which must not be empty.
char32_t take_character(std::string_view& text);
// Takes all that can be printed off some bytes, with U+FFFD for what is not UTF-8. Unless the text
// `has_ended`, a character that may yet be completed stays.
std::string take_whole_characters(std::string& bytes, bool has_ended);
std::string utf8_of(char32_t character);
// Where the character starts that this byte of a text in UTF-8 belongs to.
inline std::ptrdiff_t start_of_character(std::string_view text, std::ptrdiff_t byte) {
  while (byte > 0 && (text[byte] & 0xc0) == 0x80) --byte;
  return byte;
}

enum class CharacterKind { kWord, kSpace, kOther };
CharacterKind kind_of(char32_t character);

}  // namespace lockstep::io
