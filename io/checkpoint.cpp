#include "io/checkpoint.h"

#include <algorithm>

#include "io/digest.h"
#include "io/hdf5.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr const char* kFormatName = "lockstep";
constexpr const char* kChecksum = "xxh3_128";

// Lists every other data set, so that a missing one is noticed and the arrays keep their order.
constexpr const char* kContents = "contents";
constexpr std::string_view kTextEntry = "text ";
constexpr std::string_view kArrayEntry = "array ";

// Adds an array as it lies in the file.
Digest add_to(Digest digest, const NamedArray& array) {
  if (!array.is_int8) return digest.add(std::as_bytes(std::span(array.values)));
  const std::vector<std::int8_t> narrow(array.values.begin(), array.values.end());
  return digest.add(std::as_bytes(std::span(narrow)));
}

void seal(hdf5::Handle dataset, const Digest& digest) {
  hdf5::write_attribute(dataset, kChecksum, digest.hex());
  dataset.close();
}

void verify(const hdf5::Handle& dataset, const Digest& digest, const std::string& path) {
  if (hdf5::text_attribute(dataset, kChecksum) != digest.hex()) {
    throw hdf5::Failure(fmt::format("/{} does not match its checksum", printable(path)));
  }
}

void write_sealed_text(const hdf5::Handle& file, const std::string& path, const std::string& text) {
  seal(hdf5::write_text(file, path, text), Digest().add(text));
}

std::string read_verified_text(const hdf5::Handle& file, const std::string& path) {
  const hdf5::Handle dataset = hdf5::open_dataset(file, path);
  std::string text = hdf5::read_text(dataset);
  verify(dataset, Digest().add(text), path);
  return text;
}

void write_contents(const Path& path, const Checkpoint& checkpoint) {
  const hdf5::Lock lock;
  hdf5::Handle file = hdf5::create_file(path);
  hdf5::write_attribute(file, "format", kFormatName);
  hdf5::write_attribute(file, "format_version", checkpoint.format_version);
  hdf5::write_attribute(file, "kind", checkpoint.kind);
  std::string contents;
  for (const auto& [name, text] : checkpoint.texts) {
    write_sealed_text(file, name, text);
    contents.append(kTextEntry).append(name).append("\n");
  }
  for (const NamedArray& array : checkpoint.arrays) {
    seal(hdf5::write_numbers(file, array.path, array.shape, array.values,
                             array.is_int8 ? hdf5::Stored::kInt8 : hdf5::Stored::kFloat32),
         add_to({}, array));
    contents.append(kArrayEntry).append(array.path).append("\n");
  }
  write_sealed_text(file, kContents, contents);
  file.close();
}

Checkpoint read_contents(const Path& path) {
  const hdf5::Lock lock;
  const hdf5::Handle file = hdf5::open_file(path);
  if (!hdf5::has_attribute(file, "format") || hdf5::text_attribute(file, "format") != kFormatName) {
    refuse("{} is an HDF5 file, but not a Lockstep checkpoint.", path.string());
  }
  Checkpoint checkpoint{.name = path.string()};
  checkpoint.format_version = hdf5::number_attribute(file, "format_version");
  if (checkpoint.format_version > kFormatVersion) {
    throw NewerFormat(
        ExitStatus::kBadInput,
        fmt::format(
            "{} has format version {}, and this Lockstep reads up to {}. Use a newer Lockstep.",
            path.string(), checkpoint.format_version, kFormatVersion));
  }
  if (checkpoint.format_version < 1) throw hdf5::Failure("its format version is not positive");
  checkpoint.kind = hdf5::text_attribute(file, "kind");
  for (const std::string& entry : split(read_verified_text(file, kContents), '\n')) {
    if (entry.starts_with(kTextEntry)) {
      const std::string name = entry.substr(kTextEntry.size());
      checkpoint.texts[name] = read_verified_text(file, name);
    } else if (entry.starts_with(kArrayEntry)) {
      const std::string name = entry.substr(kArrayEntry.size());
      const hdf5::Handle dataset = hdf5::open_dataset(file, name);
      checkpoint.arrays.push_back(
          {name, hdf5::shape_of(dataset), hdf5::read_floats(dataset), hdf5::holds_int8(dataset)});
      verify(dataset, add_to({}, checkpoint.arrays.back()), name);
    } else if (!entry.empty()) {
      throw hdf5::Failure(fmt::format(R"(/{} lists "{}")", kContents, printable(entry)));
    }
  }
  return checkpoint;
}

}  // namespace

const NamedArray* Checkpoint::find(std::string_view path) const {
  for (const NamedArray& array : arrays) {
    if (array.path == path) return &array;
  }
  return nullptr;
}

bool Checkpoint::has_folder(const std::string& path) const {
  return std::ranges::any_of(arrays, [prefix = path + "/"](const NamedArray& array) {
    return array.path.starts_with(prefix);
  });
}

std::string Checkpoint::weights_digest() const {
  Digest digest;
  for (const NamedArray& array : arrays) {
    if (array.path.starts_with("model/")) digest = add_to(digest, array);
  }
  return digest.hex();
}

void write_checkpoint(const Path& path, const Checkpoint& checkpoint, const Check& last_check) {
  PendingFile pending(path);
  try {
    write_contents(pending.temporary(), checkpoint);
  } catch (const hdf5::Failure& failure) {
    fail("cannot write {}: {}. Earlier checkpoints are untouched.", path.string(), failure.what());
  }
  pending.commit(last_check);
}

Checkpoint read_checkpoint(const Path& path) {
  if (!Mapping::of_file(path).text().starts_with("\x89HDF\r\n\x1a\n")) {
    refuse(
        "{} is not a Lockstep checkpoint, or is damaged: it does not start as an HDF5 file does.",
        path.string());
  }
  try {
    return read_contents(path);
  } catch (const hdf5::Failure& failure) {
    refuse("{} is damaged: {}.", path.string(), failure.what());
  }
}

}  // namespace lockstep::io
