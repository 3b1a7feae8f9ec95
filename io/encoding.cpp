#include "io/encoding.h"

#include <iconv.h>
#include <rapidjson/encodedstream.h>
#include <unicase.h>
#include <unictype.h>
#include <uninorm.h>
#include <unistr.h>

#include <array>
#include <cerrno>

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

// RapidJSON's detector also knows UTF-16 without a byte-order mark, which uchardet takes for ASCII.
std::string_view wide_encoding(std::string_view start) {
  constexpr std::array kNames{"", "UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"};
  rapidjson::MemoryStream bytes(start.data(), start.size());
  return kNames[rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream>(bytes).GetType()];
}

Decoder::Decoder(std::string_view encoding) {
  iconv_t converter = iconv_open("UTF-8", std::string(encoding).c_str());
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    refuse("this system's iconv cannot read {}. Save the file as UTF-8.", encoding);
  converter_.reset(converter, iconv_close);
}

std::optional<std::string> Decoder::decode(std::string_view piece) {
  pending_ += piece;
  std::string text(3 * pending_.size(), '\0');
  char* in = pending_.data();
  char* out = text.data();
  size_t in_left = pending_.size();
  size_t out_left = text.size();
  if (iconv(converter_.get(), &in, &in_left, &out, &out_left) == static_cast<size_t>(-1) &&
      errno != EINVAL)
    return {};
  pending_.erase(0, pending_.size() - in_left);
  text.resize(text.size() - out_left);
  return text;
}

size_t utf8_prefix(std::string_view text) {
  const std::uint8_t* invalid = u8_check(units_of(text), text.size());
  return invalid == nullptr ? text.size() : invalid - units_of(text);
}

// This is a fixed rule and no guess, because checkpoints hold categories as it spells them. Latin-1
// takes the five bytes that Windows-1252 leaves undefined.
std::string as_utf8(std::string_view text) {
  if (utf8_prefix(text) == text.size()) return std::string(text);
  return Decoder("WINDOWS-1252").decode(text).value_or(Decoder("ISO-8859-1").decode(text).value());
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
