#pragma once

#include <string>
#include <string_view>

namespace lockstep::io {

// How many bytes at the start of the text are whole, well-formed characters of UTF-8.
size_t utf8_prefix(std::string_view text);

// With U+FFFD for bytes that are not UTF-8, and ? for each character that could steer a terminal.
// Line ends and tabs stay.
std::string without_controls(std::string_view text);
std::string on_one_line(std::string_view text);  // The same, with ? for line ends too.

// With its accents composed (NFC), so that equal names have equal bytes. Text that is not UTF-8
// stays as it is.
std::string composed(std::string_view text);

// In lower case and with accents composed, for comparing names.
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
