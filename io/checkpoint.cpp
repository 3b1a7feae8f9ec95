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

void write_array(const hdf5::Handle& file, const NamedArray& array) {
  hdf5::Handle dataset = hdf5::create_numbers(file, array.path, array.shape, stored_type_of(array));
  const Index rows = array.size() == 0 ? 0 : array.shape.at(0);
  const Index row_size = rows == 0 ? 1 : array.size() / rows;
  StoredPiece stored(array.is_int8, array.type);
  Digest digest;
  std::vector<float> values;
  for_each_piece(rows, std::max<Index>(1, kArrayPiece / row_size), [&](Range some) {
    values.resize(some.size() * row_size);
    array.read(some.begin * row_size, values);
    const ConstBytes bytes = stored.encode(values);
    hdf5::write_rows(dataset, some, bytes);
    digest.add(bytes);
  });
  if (!array.checksum.empty() && digest.hex() != array.checksum)
    throw hdf5::Failure(fmt::format("the file that /{} comes from has changed", array.path));
  seal(std::move(dataset), digest);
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

void write_contents(const Path& path, const Checkpoint& checkpoint) {
  const hdf5::Lock lock;
  hdf5::Handle file = hdf5::create_file(path);
  hdf5::write_attribute(file, "format", kFormatName);
  hdf5::write_attribute(file, "format_version", kNewestFormat);
  hdf5::write_attribute(file, "kind", checkpoint.kind);
  std::string contents;
  for (const auto& [name, text] : checkpoint.texts) {
    write_sealed_text(file, name, text);
    contents.append(kTextEntry).append(name).append("\n");
  }
  for (const NamedArray& array : checkpoint.arrays) {
    write_array(file, array);
    contents.append(kArrayEntry).append(array.path).append("\n");
  }
  write_sealed_text(file, kContents, contents);
  file.close();
}

Checkpoint read_contents(const Path& path, bool verifies_arrays) {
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
    if (entry.starts_with(kTextEntry)) {
      const std::string name = entry.substr(kTextEntry.size());
      checkpoint.texts[name] = read_verified_text(file, name);
    } else if (entry.starts_with(kArrayEntry)) {
      const std::string name = entry.substr(kArrayEntry.size());
      const hdf5::Handle dataset = hdf5::open_dataset(file, name);
      checkpoint.arrays.push_back(
          open_array(dataset, {descriptor, checkpoint.name, name, hdf5::offset_of_numbers(dataset)},
                     verifies_arrays));
    } else if (!entry.empty()) {
      throw hdf5::Failure(fmt::format(R"(/{} lists "{}")", kContents, printable(entry)));
    }
  }
  return checkpoint;
}

Checkpoint open_as_checkpoint(const Path& path, bool verifies_arrays) {
  size_of_input(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)), path);
  if (!hdf5::is_hdf5(start_of(path, 8))) {
    refuse(
        "{} is not a Lockstep checkpoint, or is damaged: it does not start as an HDF5 file does.",
        path.string());
  }
  try {
    return read_contents(path, verifies_arrays);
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

std::string Checkpoint::weights_digest() const {
  Digest digest;
  std::vector<float> values;
  for (const NamedArray& array : arrays) {
    StoredPiece stored(array.is_int8, DType::kFp32);
    for_each_piece(is_weight(array) ? array.size() : 0, kArrayPiece, [&](Range piece) {
      values.resize(piece.size());
      array.read(piece.begin, values);
      digest.add(stored.encode(values));
    });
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

Checkpoint read_checkpoint(const Path& path, ReadMode mode) {
  Checkpoint checkpoint = open_as_checkpoint(path, mode != ReadMode::kUnverified);
  if (mode == ReadMode::kModel) std::erase_if(checkpoint.arrays, std::not_fn(is_weight));
  return checkpoint;
}

}  // namespace lockstep::io
