#include "io/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <utility>

#include "io/array.h"
#include "io/encoding.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";

// UTF-32 comes first, since one of its marks starts with one of UTF-16.
constexpr std::array<Named<std::string_view>, 5> kByteOrderMarks{{{"UTF-32LE", {"\xff\xfe\0\0", 4}},
                                                                  {"UTF-32BE", {"\0\0\xfe\xff", 4}},
                                                                  {"UTF-16LE", "\xff\xfe"},
                                                                  {"UTF-16BE", "\xfe\xff"},
                                                                  {"", kUtf8Mark}}};

void read_lines(TextReader reader, const std::function<void(std::string_view)>& take) {
  char previous = 0;
  for (std::string piece; !(piece = reader.next()).empty();) {
    size_t kept = 0;
    for (const char byte : piece) {
      if (std::exchange(previous, byte) != '\r' || byte != '\n')
        piece[kept++] = byte == '\r' ? '\n' : byte;
    }
    take(std::string_view(piece).substr(0, kept));
  }
}

}  // namespace

TextReader::TextReader(Source source, std::string encoding, std::string_view wanted,
                       std::string advice)
    : source_(std::move(source)), encoding_(std::move(encoding)), advice_(std::move(advice)) {
  const std::string start = source_.peek(32);
  const auto* mark = std::ranges::find_if(kByteOrderMarks, [&](const Named<std::string_view>& one) {
    return start.starts_with(one.value);
  });
  if (mark != kByteOrderMarks.end()) encoding_ = mark->name;
  if (encoding_.empty()) {
    check_not_binary(name(), start, wanted);
    return;
  }
  iconv_t converter = iconv_open("UTF-8", encoding_.c_str());
  // After a slash, iconv takes an order to drop or replace what it cannot read.
  if (reinterpret_cast<std::intptr_t>(converter) != -1) converter_.reset(converter, iconv_close);
  if (!converter_ || encoding_.find('/') != std::string::npos)
    refuse(R"(--encoding: this system knows no "{}". iconv -l lists those that it does.)",
           printable(encoding_));
}

// Stops before a character that is cut or malformed.
std::string TextReader::take_decoded() {
  if (!converter_) {
    std::string text = std::move(undecoded_);
    undecoded_ = text.substr(utf8_prefix(text));
    text.resize(text.size() - undecoded_.size());
    return text;
  }
  std::string text(4 * undecoded_.size() + 8, '\0');
  char* in = undecoded_.data();
  char* out = text.data();
  size_t in_left = undecoded_.size();
  size_t out_left = text.size();
  iconv(converter_.get(), &in, &in_left, &out, &out_left);
  if (has_ended()) iconv(converter_.get(), nullptr, nullptr, &out, &out_left);
  undecoded_.erase(0, undecoded_.size() - in_left);
  text.resize(text.size() - out_left);
  return text;
}

std::string TextReader::next() {
  constexpr Index kTextPiece = Index{1} << 20;
  constexpr size_t kLongestCharacter = 4;
  undecoded_ += source_.read_some(kTextPiece);
  std::string text = take_decoded();
  if (std::exchange(is_at_start_, false) && text.starts_with(kUtf8Mark))
    text.erase(0, kUtf8Mark.size());
  const std::string_view sound = std::string_view(text).substr(0, text.find('\0'));
  line_ += std::ranges::count(sound, '\n');
  const std::string expected = encoding_.empty() ? "UTF-8" : encoding_;
  if (sound.size() < text.size())
    refuse("{} is binary, or not {}: line {} holds a zero byte. {}", name(), expected, line_,
           advice_);
  if (undecoded_.size() >= kLongestCharacter || (!undecoded_.empty() && has_ended()))
    refuse("{} is {}not {}: see line {}. {}", name(),
           undecoded_.size() < kLongestCharacter ? "truncated, or " : "", expected, line_, advice_);
  return text;
}

bool starts_as_utf8(const Path& path) {
  constexpr size_t kLookedAt = size_t{1} << 20;
  const std::string start = is_regular_file(path) ? Source(path).peek(kLookedAt + 4) : "";
  return utf8_prefix(start) >= std::min(start.size(), kLookedAt) &&
         std::ranges::any_of(start, [](unsigned char byte) { return byte >= 0x80; });
}

TextReader open_text(const Path& path, const std::string& encoding) {
  return {Source(path), encoding, "text",
          fmt::format("{} If it holds token ids, give --tokens ids.", kOnEncoding)};
}

void read_text(const Path& path, const std::string& encoding,
               const std::function<void(std::string_view)>& take) {
  read_lines(open_text(path, encoding), take);
}

std::string read_whole_text(const Path& path, Index most) {
  std::string text;
  read_lines({Source(path), "", "text", "Save it as UTF-8."}, [&](std::string_view piece) {
    if (std::ssize(text += piece) > most)
      refuse("{} is larger than the limit of {}.", path.string(),
             format_bytes(static_cast<double>(most)));
  });
  return text;
}

}  // namespace lockstep::io
