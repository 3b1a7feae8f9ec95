// Recognises a data file by its first bytes.
#include <algorithm>
#include <array>

#include "io/array.h"
#include "io/hdf5.h"
#include "io/zip_file.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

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
    Stranger{"PK"sv, "It is a zip archive or a workbook: unzip it, or save the sheet as CSV."},
    Stranger{"\x89HDF"sv, "It is an HDF5 file."},
    Stranger{"\x1f\x8b"sv, "It was gzipped twice: unpack it once."},
    Stranger{"\xd0\xcf\x11\xe0"sv, "It is an Excel workbook: save the sheet as CSV."},
    Stranger{"CDF"sv, "It is a classic netCDF file: convert it with nccopy -k nc4."},
    Stranger{"MATLAB 5"sv, "It is an older MATLAB file: save it with -v7.3."},
    Stranger{"PAR1"sv, "It is a Parquet file: save it as CSV or HDF5."},
    Stranger{"\x93NUMPY"sv, "It is a .npy file."},
    Stranger{"BZh"sv, "It is packed with bzip2: unpack it first."},
    Stranger{"\3757zXZ"sv, "It is packed with xz: unpack it first."},
    Stranger{"\x28\xb5\x2f\xfd"sv, "It is packed with zstd: unpack it first."},
    Stranger{"version https://git-lfs"sv, "It is a Git LFS pointer: run git lfs pull."},
    Stranger{"<"sv, "It looks like a web page: the download may have failed."},
};

struct Address {
  Path file;
  std::string member;
};

Address address_of(const Path& path) {
  const std::string text = path.string();
  std::error_code error;
  if (std::filesystem::exists(path, error)) return {path, ""};
  for (size_t colon = text.find(':'); colon != std::string::npos;
       colon = text.find(':', colon + 1)) {
    if (std::filesystem::is_regular_file(text.substr(0, colon), error))
      return {text.substr(0, colon),
              text.substr(std::min(text.size(), text.find_first_not_of('/', colon + 1)))};
  }
  return {path, ""};
}

// The member that was asked for, or the only one.
std::string choose(const Address& address, std::vector<std::string> members) {
  if (members.empty()) refuse("{} holds no arrays.", address.file.string());
  if (address.member.empty() && members.size() == 1) return members.front();
  if (std::ranges::count(members, address.member) > 0) return address.member;
  const std::string example =
      address.member.empty() ? members.front() : nearest_name(address.member, members);
  refuse(
      "{} {}. Name one, as in {}:/{}. It has {}.", address.file.string(),
      address.member.empty() ? "holds several arrays" : "has no array " + printable(address.member),
      address.file.string(), printable(example), printable(join(members, ", ")));
}

Array load_from_npz(const Address& address) {
  const ZipFile archive(address.file);
  std::vector<std::string> names;
  for (const std::string& member : archive.members()) {
    if (member.ends_with(".npy")) names.push_back(member.substr(0, member.size() - 4));
  }
  if (names.empty()) refuse("{} is not a .npz file. {}", address.file.string(), advice_on("PK"));
  const std::string name = choose(address, names);
  Source source(fmt::format("{}:{}", address.file.string(), printable(name)),
                archive.unpack(name + ".npy"));
  return read_array(source);
}

Array load_from_hdf5(const Address& address, Mapping contents, bool raw_values) {
  std::string name = address.file.string();
  const hdf5::Lock lock;
  try {
    const hdf5::Handle file = hdf5::open_file(address.file);
    const std::string linked = hdf5::follow_soft_links(file, address.member);
    const std::string path =
        hdf5::has_link(file, linked) ? linked : choose(address, hdf5::datasets_in(file));
    name += ":/" + printable(path);
    return hdf5_array(file, path, name, std::move(contents), raw_values);
  } catch (const hdf5::Failure& failure) {
    refuse("cannot read {}: {}.", name, failure.what());
  }
}

}  // namespace

std::string_view advice_on(std::string_view start) {
  for (const Stranger& stranger : kStrangers) {
    if (start.starts_with(stranger.magic)) return stranger.advice;
  }
  return "";
}

// Text may well start with "<" or "PK", but not with those and a control character.
void check_not_binary(const std::string& name, std::string_view start, std::string_view wanted) {
  const bool controls =
      std::ranges::any_of(start, [](unsigned char byte) { return byte < '\t' || byte >= 0xf8; });
  if (const std::string_view advice = advice_on(start); controls && !advice.empty())
    refuse("{} is not {}. {}", name, wanted, advice);
}

bool holds_arrays(const Path& path) {
  const Address address = address_of(path);
  const std::string start = Source(address.file).peek(1024);
  return !address.member.empty() || start.starts_with("PK\3\4") || hdf5::is_hdf5(start) ||
         std::ranges::any_of(kFormats,
                             [&](const Format& format) { return start.starts_with(format.magic); });
}

Array load_array(const Path& path, bool raw_values) {
  const Address address = address_of(path);
  Mapping contents = Mapping::of_file(address.file);
  if (contents.text().starts_with("PK")) return load_from_npz(address);
  if (hdf5::is_hdf5(contents.text().substr(0, 4096)))
    return load_from_hdf5(address, std::move(contents), raw_values);
  if (!address.member.empty())
    refuse("{} is neither an HDF5 nor a .npz file, so it has no {}. {}", address.file.string(),
           printable(address.member), advice_on(contents.text().substr(0, 32)));
  Source source(path.string(), std::move(contents));
  return read_array(source);
}

Array read_array(Source& source) {
  const std::string start = source.peek(32);
  if (start.empty()) refuse("{} is empty once unpacked.", source.name());
  for (const Format& format : kFormats) {
    if (start.starts_with(format.magic)) return {source, format.read_header(source)};
  }
  const std::string_view advice = advice_on(start);
  refuse(
      "{} is neither an IDX nor a .npy file. {}", source.name(),
      advice.empty() ? "Save the array with numpy.save, or for a CSV file give --target." : advice);
}

}  // namespace lockstep::io
