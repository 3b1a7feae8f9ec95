#include "io/text_file.h"

#include <glob.h>

#include <algorithm>
#include <utility>

#include "io/array.h"
#include "io/encoding.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

void check_start(const std::string& name, std::string_view start) {
  if (const std::string_view wide = wide_encoding(start); !wide.empty())
    refuse(
        "{} is text in {}, not UTF-8. Convert it: iconv -f {} -t UTF-8. If it holds token ids, "
        "give --tokens ids.",
        name, wide.substr(0, 6), wide);
  check_not_binary(name, start, "text");
}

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
  constexpr Index kTextPiece = Index{1} << 20;
  Source source(path);
  check_start(source.name(), source.peek(16));
  if (source.peek(3) == "\xef\xbb\xbf") source.read_header(3);
  Index line = 1;
  char previous = 0;
  std::string unfinished;  // The start of a character that goes on in the next piece.
  for (std::string piece; !(piece = source.read_some(kTextPiece)).empty();) {
    piece.insert(0, unfinished);
    const size_t valid = utf8_prefix(piece);
    unfinished = piece.substr(valid);
    size_t kept = 0;
    for (const char byte : std::string_view(piece).substr(0, valid)) {
      if (byte == 0)
        refuse(
            "{} is a binary file, not text: line {} holds a zero byte. For a file of token ids, "
            "give --tokens ids.",
            source.name(), line);
      if (std::exchange(previous, byte) == '\r' && byte == '\n') continue;
      piece[kept++] = byte == '\r' ? '\n' : byte;
      if (piece[kept - 1] == '\n') ++line;
    }
    if (unfinished.size() > 3 || std::ranges::any_of(unfinished, isascii)) {
      refuse(
          "{} is not UTF-8: see line {}. If it is Latin-1 or Windows-1252, convert it: iconv -f "
          "WINDOWS-1252 -t UTF-8. If it holds token ids, give --tokens ids.",
          source.name(), line);
    }
    take(std::string_view(piece).substr(0, kept));
  }
  if (!unfinished.empty())
    refuse("{} is truncated, or not UTF-8: it ends inside a character.", source.name());
}

std::string read_whole_text(const Path& path, Index most) {
  std::string text;
  read_text(path, [&](std::string_view piece) {
    if (std::ssize(text += piece) > most)
      refuse("{} is larger than the limit of {}.", path.string(),
             format_bytes(static_cast<double>(most)));
  });
  return text;
}

}  // namespace lockstep::io
