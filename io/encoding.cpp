#include "io/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <cwctype>
#include <utility>

#include "ops/base/error.h"

namespace lockstep::io {

using namespace std::string_view_literals;

std::string_view wide_encoding(std::string_view start) {
  const auto zeros_at = [&](size_t first) {
    return start.size() >= 4 && start[first] == 0 && start[first + 2] == 0 &&
           start[1 - first] != 0 && start[3 - first] != 0;
  };
  if (start.starts_with("\xff\xfe\0\0"sv)) return "UTF-32LE";
  if (start.starts_with("\0\0\xfe\xff"sv)) return "UTF-32BE";
  if (start.starts_with("\xff\xfe") || zeros_at(1)) return "UTF-16LE";
  if (start.starts_with("\xfe\xff") || zeros_at(0)) return "UTF-16BE";
  return "";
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

bool Utf8Check::takes(unsigned char byte) {
  if (missing_ > 0) {
    --missing_;
    return byte >= std::exchange(least_, 0x80) && byte <= std::exchange(most_, 0xbf);
  }
  if (byte < 0x80) return true;
  missing_ = byte < 0xe0 ? 1 : byte < 0xf0 ? 2 : 3;
  least_ = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
  most_ = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
  return byte >= 0xc2 && byte <= 0xf4;
}

bool is_utf8(std::string_view text) {
  Utf8Check check;
  return std::ranges::all_of(text, [&](char byte) { return check.takes(byte); }) &&
         check.is_complete();
}

std::string as_utf8(std::string_view text) {
  if (is_utf8(text)) return std::string(text);
  if (std::optional<std::string> western = Decoder("WINDOWS-1252").decode(text)) return *western;
  return Decoder("ISO-8859-1")
      .decode(text)
      .value_or("");  // Has the five bytes that the other lacks.
}

std::string folded(std::string_view text) {
  static const locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  std::string lower(text);
  for (size_t i = 0; i < lower.size(); ++i) {
    const auto byte = static_cast<unsigned char>(lower[i]);
    if (byte >= 'A' && byte <= 'Z') lower[i] = static_cast<char>(byte + 'a' - 'A');
    // Latin, Greek and Cyrillic letters take two bytes.
    if (byte >> 5 != 0b110 || i + 1 == lower.size() || unicode == nullptr) continue;
    const wint_t letter = towlower_l((byte & 0x1fU) << 6 | (lower[i + 1] & 0x3fU), unicode);
    if (letter < 0x80 || letter >= 0x800) continue;
    lower[i] = static_cast<char>(0xc0 | letter >> 6);
    lower[++i] = static_cast<char>(0x80 | (letter & 0x3f));
  }
  return lower;
}

}  // namespace lockstep::io
