#include "io/text_file.h"

#include <glob.h>

#include <algorithm>
#include <utility>

#include "io/array.h"
#include "ops/error.h"

namespace lockstep::io {
namespace {

using namespace std::string_view_literals;

void check_start(const std::string& name, std::string_view start) {
  const auto zeros_at = [&](size_t first) {
    return start.size() >= 4 && start[first] == 0 && start[first + 2] == 0 &&
           start[1 - first] != 0 && start[3 - first] != 0;
  };
  const bool wider = start.starts_with("\xff\xfe\0\0"sv) || start.starts_with("\0\0\xfe\xff"sv);
  if (wider || start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff") || zeros_at(0) ||
      zeros_at(1)) {
    refuse("{0} is text in {1}, not UTF-8. Convert it: iconv -f {1} -t UTF-8.", name,
           wider ? "UTF-32" : "UTF-16");
  }
  // Text may well start with "<" or "PK", but not with those and a byte below the space.
  const bool controls =
      std::ranges::any_of(start, [](unsigned char byte) { return byte < '\t' || byte >= 0xf8; });
  if (const std::string_view advice = advice_on(start); controls && !advice.empty())
    refuse("{} is not text. {}", name, advice);
}

// Follows the table of well-formed sequences in the Unicode standard, section 3.9.
class Utf8Check {
 public:
  bool takes(unsigned char byte) {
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
  bool is_complete() const { return missing_ == 0; }

 private:
  int missing_ = 0;
  int least_ = 0;
  int most_ = 0;
};

}  // namespace

std::vector<Path> files_named_by(const Path& path) {
  std::error_code error;
  std::vector<Path> files;
  if (std::filesystem::is_directory(path, error)) {
    for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
      if (!entry.is_directory() && !entry.path().filename().string().starts_with('.'))
        files.push_back(entry.path());
    }
    if (files.empty()) refuse("the folder {} holds no files that can be read.", path.string());
  } else if (!std::filesystem::exists(path, error)) {
    glob_t found{};
    if (glob(path.c_str(), 0, nullptr, &found) == 0)
      files.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
  }
  std::ranges::sort(files);
  return files.empty() ? std::vector{path} : files;
}

void read_text(const Path& path, const std::function<void(std::string_view)>& take) {
  constexpr Index kPiece = Index{1} << 20;
  Source source(path);
  check_start(source.name(), source.peek(16));
  if (source.peek(3) == "\xef\xbb\xbf") source.read_header(3);
  Utf8Check check;
  Index line = 1;
  char previous = 0;
  for (std::string piece; !(piece = source.read_header(std::ssize(source.peek(kPiece)))).empty();) {
    size_t kept = 0;
    for (const char byte : piece) {
      if (byte == 0)
        refuse("{} is a binary file, not text: line {} holds a zero byte.", source.name(), line);
      if (!check.takes(byte)) {
        refuse(
            "{} is not UTF-8: see line {}. If it is Latin-1 or Windows-1252, convert it: iconv -f "
            "WINDOWS-1252 -t UTF-8.",
            source.name(), line);
      }
      if (std::exchange(previous, byte) == '\r' && byte == '\n') continue;
      piece[kept++] = byte == '\r' ? '\n' : byte;
      if (piece[kept - 1] == '\n') ++line;
    }
    take(std::string_view(piece).substr(0, kept));
  }
  if (!check.is_complete())
    refuse("{} is truncated, or not UTF-8: it ends inside a character.", source.name());
}

}  // namespace lockstep::io
