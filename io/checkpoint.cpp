#include "io/checkpoint.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "io/hdf5.h"
#include "ops/base/digest.h"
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
constexpr std::string_view kLinkEntry = "link ";

bool is_weight(std::string_view path) { return path.starts_with("model/"); }

hdf5::Stored stored_type_of(const NamedArray& array) {
  return array.is_int8                ? hdf5::Stored::kInt8
         : array.type == DType::kBf16 ? hdf5::Stored::kBfloat16
         : array.type == DType::kFp16 ? hdf5::Stored::kFloat16
                                      : hdf5::Stored::kFloat32;
}

// A piece of an array as a file holds it.
class StoredPiece {
 public:
  StoredPiece(bool is_int8, DType type) : is_int8_(is_int8), type_(type) {}

  Index value_bytes() const { return is_int8_ ? 1 : element_bytes(type_); }

  // Where the stored form of `values` goes, which for fp32 is the values themselves.
  Bytes bytes_for(Floats values) {
    if (value_bytes() == sizeof(float)) return std::as_writable_bytes(values);
    halves_.resize(values.size());
    return std::as_writable_bytes(std::span(halves_)).first(values.size() * value_bytes());
  }
  ConstBytes encode(Floats values) {
    const Bytes bytes = bytes_for(values);
    if (is_int8_) {
      std::ranges::copy(values, reinterpret_cast<std::int8_t*>(bytes.data()));
    } else if (type_ != DType::kFp32) {
      narrow_values(values, type_, halves_);
    }
    return bytes;
  }
  void decode(Floats values) const {
    if (is_int8_) {
      std::copy_n(reinterpret_cast<const std::int8_t*>(halves_.data()), values.size(),
                  values.begin());
    } else if (type_ != DType::kFp32) {
      widen_values(halves_, type_, values);
    }
  }

 private:
  bool is_int8_;
  DType type_;
  std::vector<std::uint16_t> halves_;
};

// The bytes of an array in an open file, which are read without HDF5 and so from any thread.
struct StoredBytes {
  void read(Index first, Bytes left) const {
    for (Index at = offset + first; !left.empty();) {
      const ssize_t count = pread(file->get(), left.data(), left.size(), at);
      if (count < 0) refuse("cannot read {}: {}.", name, last_system_error());
      if (count == 0) refuse("{} is damaged: it ends inside /{}.", name, printable(path));
      left = left.subspan(count);
      at += count;
    }
  }

  Digest digest(Index length) const {
    Digest all;
    std::vector<std::byte> bytes;
    for_each_piece(length, kArrayPiece, [&](Range piece) {
      bytes.resize(piece.size());
      read(piece.begin, bytes);
      all.add(bytes);
    });
    return all;
  }

  std::shared_ptr<Descriptor> file;
  std::string name;
  std::string path;
  Index offset;
};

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

NamedArray open_array(const hdf5::Handle& dataset, const StoredBytes& bytes, bool verifies) {
  const hdf5::Stored type = hdf5::type_of_numbers(dataset);
  NamedArray array{.path = bytes.path,
                   .shape = hdf5::shape_of(dataset),
                   .is_int8 = type == hdf5::Stored::kInt8,
                   .type = type == hdf5::Stored::kBfloat16  ? DType::kBf16
                           : type == hdf5::Stored::kFloat16 ? DType::kFp16
                                                            : DType::kFp32,
                   .checksum = hdf5::text_attribute(dataset, kChecksum)};
  const StoredPiece empty(array.is_int8, array.type);
  array.source = [bytes, empty](Index first, Floats out) {
    StoredPiece stored = empty;
    bytes.read(first * stored.value_bytes(), stored.bytes_for(out));
    stored.decode(out);
  };
  if (verifies) verify(dataset, bytes.digest(array.size() * empty.value_bytes()), array.path);
  return array;
}

// Reads the file alone, and not its parts.
Checkpoint read_contents(const Path& path, ReadMode mode) {
  const hdf5::Lock lock;
  const hdf5::Handle file = hdf5::open_file(path);
  if (!hdf5::has_attribute(file, "format") || hdf5::text_attribute(file, "format") != kFormatName) {
    refuse("{} is an HDF5 file, but not a Lockstep checkpoint.", path.string());
  }
  Checkpoint checkpoint{.name = path.string()};
  const auto descriptor = std::make_shared<Descriptor>(open(path.c_str(), O_RDONLY | O_CLOEXEC));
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
    const std::string name = entry.substr(entry.find(' ') + 1);
    if (entry.starts_with(kTextEntry)) {
      if (mode != ReadMode::kIndex || name.find('/') == std::string::npos)
        checkpoint.texts[name] = read_verified_text(file, name);
    } else if (entry.starts_with(kArrayEntry)) {
      if (mode == ReadMode::kIndex || (mode == ReadMode::kModel && !is_weight(name))) continue;
      const hdf5::Handle dataset = hdf5::open_dataset(file, name);
      checkpoint.arrays.push_back(
          open_array(dataset, {descriptor, checkpoint.name, name, hdf5::offset_of_numbers(dataset)},
                     mode != ReadMode::kUnverified));
    } else if (const std::vector<std::string> words = split(name, ' ');
               entry.starts_with(kLinkEntry) && words.size() == 3) {
      check_part_name(words[0]);
      if (mode != ReadMode::kModel || is_weight(words[2]))
        checkpoint.arrays.push_back({.path = words[2], .part = {words[0], words[1]}});
    } else if (!entry.empty()) {
      throw hdf5::Failure(fmt::format(R"(/{} lists "{}")", kContents, printable(entry)));
    }
  }
  return checkpoint;
}

Checkpoint open_as_checkpoint(const Path& path, ReadMode mode) {
  size_of_input(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)), path);
  if (!hdf5::is_hdf5(start_of(path, 8))) {
    refuse(
        "{} is not a Lockstep checkpoint, or is damaged: it does not start as an HDF5 file does.",
        path.string());
  }
  try {
    return read_contents(path, mode);
  } catch (const hdf5::Failure& failure) {
    refuse("{} is damaged: {}.", path.string(), failure.what());
  }
}

}  // namespace

const NamedArray* Checkpoint::find(std::string_view path) const {
  for (const NamedArray& array : arrays) {
    if (array.path == path) return &array;
  }
  return nullptr;
}

void NamedArray::read(Index first, Floats out) const {
  if (values.empty() && !out.empty()) return source(first, out);
  std::ranges::copy(std::span(values).subspan(first, out.size()), out.begin());
}

std::vector<float> NamedArray::read_all() const {
  std::vector<float> all(size());
  for_each_piece(size(), kArrayPiece,
                 [&](Range piece) { read(piece.begin, slice(Floats(all), piece)); });
  return all;
}

void NamedArray::for_each_stored_piece(const std::function<void(Range)>& visit) const {
  const Index row = size() == 0 ? 1 : size() / shape.at(0);
  for_each_piece(size(), std::max<Index>(1, kArrayPiece / row) * row, visit);
}

std::string Checkpoint::weights_digest() const {
  Digest digest;
  std::vector<float> values;
  for (const NamedArray& array : arrays) {
    StoredPiece stored(array.is_int8, DType::kFp32);
    if (!is_weight(array.path)) continue;
    array.for_each_stored_piece([&](Range piece) {
      values.resize(piece.size());
      array.read(piece.begin, values);
      digest.add(stored.encode(values));
    });
  }
  return digest.hex();
}

CheckpointWriter::CheckpointWriter(const Path& path, const std::string& kind)
    : path_(path), pending_(path) {
  under_lock([&] {
    file_ = hdf5::create_file(pending_.temporary());
    hdf5::write_attribute(file_, "format", kFormatName);
    hdf5::write_attribute(file_, "format_version", kNewestFormat);
    hdf5::write_attribute(file_, "kind", kind);
  });
}

// The lock is let go between pieces, since training may read its data through HDF5 meanwhile.
void CheckpointWriter::under_lock(const std::function<void()>& write) const {
  try {
    const hdf5::Lock lock;
    write();
  } catch (const hdf5::Failure& failure) {
    fail("cannot write {}: {}. Earlier checkpoints are untouched.", path_.string(), failure.what());
  }
}

void CheckpointWriter::add(const NamedArray& array) {
  hdf5::Handle dataset;
  under_lock([&] {
    dataset = hdf5::create_numbers(file_, array.path, array.shape, stored_type_of(array));
  });
  StoredPiece stored(array.is_int8, array.type);
  Digest digest;
  std::vector<float> values;
  array.for_each_stored_piece([&](Range piece) {
    const Index row = array.size() / array.shape.front();
    values.resize(piece.size());
    array.read(piece.begin, values);
    const ConstBytes bytes = stored.encode(values);
    under_lock([&] { hdf5::write_rows(dataset, {piece.begin / row, piece.end / row}, bytes); });
    digest.add(bytes);
  });
  if (!array.checksum.empty() && digest.hex() != array.checksum)
    fail("cannot write {}: the file that /{} comes from has changed.", path_.string(), array.path);
  under_lock([&] { seal(std::move(dataset), digest); });
  contents_ += fmt::format("{}{}\n", kArrayEntry, array.path);
  digest_.add(array.path).add(digest.hex());
}

void CheckpointWriter::add_link(const std::string& path, const Part& part) {
  under_lock([&] { hdf5::write_external_link(file_, path, part.file); });
  contents_ += fmt::format("{}{} {} {}\n", kLinkEntry, part.file, part.digest, path);
}

void CheckpointWriter::add_texts(const std::map<std::string, std::string>& texts) {
  for (const auto& text : texts) {
    under_lock([&] { write_sealed_text(file_, text.first, text.second); });
    contents_ += fmt::format("{}{}\n", kTextEntry, text.first);
    digest_.add(text.first).add(text.second);
  }
}

void CheckpointWriter::commit(const Path& path, const Check& last_check) {
  under_lock([&] {
    write_sealed_text(file_, kContents, contents_);
    file_.close();
  });
  pending_.set_destination(path);
  pending_.commit(last_check);
}

void write_checkpoint(const Path& path, const Checkpoint& checkpoint) {
  CheckpointWriter writer(path, checkpoint.kind);
  writer.add_texts(checkpoint.texts);
  for (const NamedArray& array : checkpoint.arrays) writer.add(array);
  writer.commit(path);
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

Checkpoint read_checkpoint(const Path& path, ReadMode mode) {
  Checkpoint checkpoint = open_as_checkpoint(path, mode);
  std::map<std::string, Checkpoint> parts;
  for (NamedArray& array : checkpoint.arrays) {
    const Part part = array.part;
    if (part.file.empty() || mode == ReadMode::kIndex) continue;
    try {
      if (!parts.contains(part.file))
        parts[part.file] = read_part(folder_of_parts(path), part, mode);
      const NamedArray* stored = parts[part.file].find(array.path);
      if (stored == nullptr || !stored->source)
        refuse("{} has no /{}.", part.file, printable(array.path));
      array = *stored;
      array.part = part;
    } catch (const Error& error) {
      refuse("{} is saved in parts, which must lie beside it in their folder: {}", path.string(),
             error.what());
    }
  }
  return checkpoint;
}

Checkpoint read_part(const Path& folder, const Part& part, ReadMode mode) {
  check_part_name(part.file);
  Checkpoint read = open_as_checkpoint(folder / part.file, mode);
  if (read.texts["digest"] != part.digest)
    refuse("{} is not the part that the checkpoint lists.", read.name);
  return read;
}

void check_part_name(const std::string& file) {
  const std::vector<std::string> steps = split(file, '/');
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '.';
  };
  if (steps.size() != 2 || (steps[0] != "parts" && steps[0] != "workers") ||
      !file.ends_with(".h5") || !std::ranges::all_of(steps[1], is_plain))
    refuse(R"(a checkpoint lists "{}", which is not the name of a part.)", printable(file));
}

Path folder_of_parts(const Path& checkpoint) {
  std::error_code ignored;
  return (is_symlink(checkpoint, ignored) ? canonical(checkpoint, ignored) : checkpoint)
      .parent_path();
}

}  // namespace lockstep::io
