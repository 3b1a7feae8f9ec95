#include "io/checkpoint.h"

#include <fcntl.h>
#include <unistd.h>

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

bool is_weight(const NamedArray& array) { return array.path.starts_with("model/"); }

// Adds an array's bytes as they lie in the file.
Digest add_to(Digest digest, const Checkpoint& checkpoint, const NamedArray& array) {
  std::vector<float> values;
  for_each_piece(array.size(), kArrayPiece, [&](Range piece) {
    values.resize(piece.size());
    checkpoint.read(array, piece.begin, values);
    if (!array.is_int8) return void(digest.add(std::as_bytes(std::span(values))));
    const std::vector<std::int8_t> narrow(values.begin(), values.end());
    digest.add(std::as_bytes(std::span(narrow)));
  });
  return digest;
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
  for (const NamedArray& listed : checkpoint.arrays) {
    const std::vector<float> made = listed.make ? listed.make() : std::vector<float>();
    const NamedArray array{
        listed.path, listed.shape, {}, listed.is_int8, listed.make ? made : listed.in_memory()};
    seal(hdf5::write_numbers(file, array.path, array.shape, array.in_memory(),
                             array.is_int8 ? hdf5::Stored::kInt8 : hdf5::Stored::kFloat32),
         add_to({}, checkpoint, array));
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
  Checkpoint checkpoint{
      .name = path.string(),
      .file = std::make_shared<Descriptor>(open(path.c_str(), O_RDONLY | O_CLOEXEC))};
  checkpoint.format_version = hdf5::number_attribute(file, "format_version");
  if (checkpoint.format_version > kNewestFormat) {
    throw NewerFormat(
        ExitStatus::kBadInput,
        fmt::format(
            "{} has format version {}, and this Lockstep reads up to {}. Use a newer Lockstep.",
            path.string(), checkpoint.format_version, kNewestFormat));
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
      checkpoint.arrays.push_back({.path = name,
                                   .shape = hdf5::shape_of(dataset),
                                   .is_int8 = hdf5::holds_int8(dataset),
                                   .file_offset = hdf5::offset_of_numbers(dataset)});
      verify(dataset, add_to({}, checkpoint, checkpoint.arrays.back()), name);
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

void Checkpoint::read(const NamedArray& array, Index first, Floats out) const {
  if (!array.in_memory().empty())
    return void(std::ranges::copy(array.in_memory().subspan(first, out.size()), out.begin()));
  std::vector<std::int8_t> narrow(array.is_int8 ? out.size() : 0);
  Bytes left =
      array.is_int8 ? std::as_writable_bytes(std::span(narrow)) : std::as_writable_bytes(out);
  for (Index offset = array.file_offset + first * (array.is_int8 ? 1 : 4); !left.empty();) {
    const ssize_t count = pread(file->get(), left.data(), left.size(), offset);
    if (count < 0) refuse("cannot read {}: {}.", name, last_system_error());
    if (count == 0) refuse("{} is damaged: it ends inside /{}.", name, printable(array.path));
    left = left.subspan(count);
    offset += count;
  }
  std::ranges::copy(narrow, out.begin());
}

std::vector<float> Checkpoint::values_of(const NamedArray& array) const {
  std::vector<float> values(array.size());
  read(array, 0, values);
  return values;
}

std::string Checkpoint::weights_digest() const {
  Digest digest;
  for (const NamedArray& array : arrays) {
    if (is_weight(array)) digest = add_to(digest, *this, array);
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

std::string checkpoint_kind(const Path& path) {
  const hdf5::Lock lock;
  try {
    const hdf5::Handle file = hdf5::open_file(path);
    return hdf5::text_attribute(file, "format") == kFormatName ? hdf5::text_attribute(file, "kind")
                                                               : "";
  } catch (const hdf5::Failure&) {
    return "";
  }
}

Checkpoint open_checkpoint(const Path& path) {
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

void load_arrays(Checkpoint& checkpoint, std::string_view prefix) {
  std::erase_if(checkpoint.arrays,
                [&](const NamedArray& array) { return !array.path.starts_with(prefix); });
  for (NamedArray& array : checkpoint.arrays) array.values = checkpoint.values_of(array);
}

Checkpoint read_model(const Path& path) {
  Checkpoint checkpoint = open_checkpoint(path);
  load_arrays(checkpoint, "model/");
  return checkpoint;
}

}  // namespace lockstep::io
