// Files of token ids. nanoGPT writes bare uint16, and llm.c puts 256 int32 before its ids: a magic
// number, a version and their count.
#include <algorithm>
#include <array>
#include <cstring>

#include "io/array.h"
#include "io/encoding.h"
#include "ops/base/error.h"

namespace lockstep::io {
namespace {

constexpr std::int32_t kGpt2Magic = 20240520;    // The ids are uint16.
constexpr std::int32_t kLlama3Magic = 20240801;  // The ids are uint32.

std::array<std::int32_t, 3> header_in(std::string_view start) {
  std::array<std::int32_t, 3> words{};
  std::memcpy(words.data(), start.data(), std::min(start.size(), sizeof(words)));
  return words;
}

// A bare file cannot say what it is, so refuse the likely mistakes.
void check_bare(const std::string& name, std::string_view start) {
  constexpr size_t kEnough = 64;
  if (start.starts_with("\x89HDF") || start.starts_with("PK\3\4"))
    refuse("{} is not a file of token ids. {}", name, advice_on(start));
  const bool has_controls =
      std::ranges::any_of(start, [](unsigned char byte) { return byte < '\t'; });
  if (start.size() >= 4 && !has_controls && utf8_prefix(start) + 3 >= start.size())
    refuse(
        "{} is text, and the model takes token ids: a .npy file, or a token file of nanoGPT or "
        "llm.c.",
        name);
  bool is_wider = start.size() >= kEnough;
  bool low_halves_vary = false;
  for (size_t at = 0; at + 4 <= start.size(); at += 4) {
    is_wider &= static_cast<unsigned char>(start[at + 2]) < 4 && start[at + 3] == 0;
    low_halves_vary |= static_cast<unsigned char>(start[at]) >= 4;
  }
  if (is_wider && low_halves_vary)
    refuse(
        "{} seems to hold ids of more than 16 bits, and has no header that says so. Save them with "
        "numpy.save.",
        name);
}

}  // namespace

bool has_token_header(std::string_view start) {
  return header_in(start)[0] == kGpt2Magic || header_in(start)[0] == kLlama3Magic;
}

Array load_token_file(const Path& path) {
  Source source(path);
  if (has_token_header(source.peek(4))) {
    const auto [magic, version, count] = header_in(source.read_header(1024));
    if (version != (magic == kGpt2Magic ? 1 : 7))
      refuse("{} is a token file of llm.c, but of version {}, which is not known.", source.name(),
             version);
    return {source,
            {.type = {.bytes = magic == kGpt2Magic ? 2 : 4},
             .shape = {count},
             .remarks = {"a token file of llm.c"}}};
  }
  check_bare(source.name(), source.peek(4096));
  if (start_of(path, 3) == "\x1f\x8b\x08")
    refuse("{} has no header that gives its length. Unpack it first.", source.name());
  const auto bytes = static_cast<Index>(file_size(path));
  if (bytes % 2 != 0)
    refuse("{} is truncated, or not uint16: it has an odd number of bytes.", source.name());
  return {source,
          {.type = {.bytes = 2},
           .shape = {bytes / 2},
           .remarks = {"bare ids, as nanoGPT writes them"}}};
}

}  // namespace lockstep::io
