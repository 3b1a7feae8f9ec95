// Recognises a data file by its first bytes.
#include <array>

#include "io/array.h"
#include "ops/error.h"

namespace lockstep::io {
namespace {

using namespace std::string_view_literals;

struct Format {
  std::string_view magic;
  ArrayLayout (*read_header)(Source&);
};

constexpr std::array kFormats{
    Format{"\x93NUMPY"sv, read_npy_header},
    Format{"\0\0"sv, read_idx_header},
};

struct Stranger {
  std::string_view magic;
  std::string_view advice;
};

constexpr std::array kStrangers{
    Stranger{"PK"sv, "It is a zip or .npz archive: unzip it and give one of the files inside."},
    Stranger{"\x89HDF"sv, "It is an HDF5 file."},
    Stranger{"\x1f\x8b"sv, "It was gzipped twice: unpack it once."},
    Stranger{"BZh"sv, "It is packed with bzip2: unpack it first."},
    Stranger{"\3757zXZ"sv, "It is packed with xz: unpack it first."},
    Stranger{"\x28\xb5\x2f\xfd"sv, "It is packed with zstd: unpack it first."},
    Stranger{"version https://git-lfs"sv, "It is a Git LFS pointer: run git lfs pull."},
    Stranger{"<"sv, "It looks like a web page: the download may have failed."},
};

}  // namespace

std::string_view advice_on(std::string_view start) {
  for (const Stranger& stranger : kStrangers) {
    if (start.starts_with(stranger.magic)) return stranger.advice;
  }
  return "";
}

Array load_array(const Path& path) {
  Source source(path);
  const std::string start = source.peek(32);
  if (start.empty()) refuse("{} is empty once unpacked.", source.name());
  for (const Format& format : kFormats) {
    if (start.starts_with(format.magic)) return {source, format.read_header(source)};
  }
  const std::string_view advice = advice_on(start);
  refuse("{} is neither an IDX nor a .npy file. {}", source.name(),
         advice.empty() ? "Save the array with numpy.save." : advice);
}

}  // namespace lockstep::io
