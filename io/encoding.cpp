#include "io/encoding.h"

#include <unicase.h>
#include <unictype.h>
#include <uninorm.h>
#include <unistr.h>

#include <algorithm>
#include <array>
#include <memory>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

const std::uint8_t* units_of(std::string_view text) {
  return reinterpret_cast<const std::uint8_t*>(text.data());
}

// Takes over a text that libunistring has allocated.
std::string adopted(std::uint8_t* units, const size_t& length) {
  const std::unique_ptr<std::uint8_t, decltype(&std::free)> owner(units, std::free);
  if (!owner) throw std::bad_alloc();
  return {reinterpret_cast<const char*>(units), length};
}

}  // namespace

size_t utf8_prefix(std::string_view text) {
  const std::uint8_t* invalid = u8_check(units_of(text), text.size());
  return invalid == nullptr ? text.size() : invalid - units_of(text);
}

std::string without_controls(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const char32_t character = take_character(text);
    const bool steers = uc_is_cntrl(character) ||
                        uc_is_property_bidi_embedding_or_override(character) ||
                        (character >= 0x2066 && character <= 0x2069);  // The bidi isolates.
    shown += steers && character != '\n' && character != '\t' ? "?" : utf8_of(character);
  }
  return shown;
}

std::string on_one_line(std::string_view text) {
  std::string line = without_controls(text);
  std::ranges::replace(line, '\n', '?');
  return line;
}

std::string composed(std::string_view text) {
  if (std::ranges::all_of(text, isascii) || utf8_prefix(text) < text.size())
    return std::string(text);
  return normalized(text, "NFC");
}

std::string folded(std::string_view text) {
  size_t length = 0;
  return adopted(u8_tolower(units_of(text), text.size(), nullptr, UNINORM_NFC, nullptr, &length),
                 length);
}

std::string normalized(std::string_view text, std::string_view form) {
  const std::array<Named<uninorm_t>, 4> forms{
      {{"NFC", UNINORM_NFC}, {"NFD", UNINORM_NFD}, {"NFKC", UNINORM_NFKC}, {"NFKD", UNINORM_NFKD}}};
  size_t length = 0;
  return adopted(u8_normalize(value_in(forms, form), units_of(text), text.size(), nullptr, &length),
                 length);
}

char32_t take_character(std::string_view& text) {
  ucs4_t character = 0;
  text.remove_prefix(u8_mbtouc(&character, units_of(text), text.size()));
  return character;
}

std::string take_whole_characters(std::string& bytes, bool has_ended) {
  std::string text;
  while (!bytes.empty()) {
    const auto* start = reinterpret_cast<const std::uint8_t*>(bytes.data());
    ucs4_t character = 0;
    constexpr int kIncomplete = -2;
    if (!has_ended && u8_mbtoucr(&character, start, bytes.size()) == kIncomplete) break;
    bytes.erase(0, u8_mbtouc(&character, start, bytes.size()));
    text += utf8_of(character);
  }
  return text;
}

std::string utf8_of(char32_t character) {
  std::array<std::uint8_t, 4> units{};
  return {units.begin(), units.begin() + u8_uctomb(units.data(), character, units.size())};
}

CharacterKind kind_of(char32_t character) {
  return uc_is_alnum(character)                  ? CharacterKind::kWord
         : uc_is_property_white_space(character) ? CharacterKind::kSpace
                                                 : CharacterKind::kOther;
}

}  // namespace lockstep::io
