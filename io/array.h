#pragma once

#include <bit>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "io/source.h"
#include "ops/base/digest.h"

namespace lockstep::io {

struct ElementType {
  enum class Kind { kUnsigned, kSigned, kFloat, kBool };
  Kind kind = Kind::kUnsigned;
  int bytes = 1;
  std::endian order = std::endian::little;

  std::string name() const;  // NumPy's name for the type, such as uint8 or float32.
};

struct ArrayLayout {
  ElementType type;
  std::vector<Index> shape;  // The first axis counts samples.
  bool fortran_order = false;
  // By the conventions of netCDF, a value is stored * scale + offset, and these mark a missing one.
  double scale = 1;
  double offset = 0;
  std::vector<double> missing;
  // So does a stored value outside this range.
  double least_valid = -HUGE_VAL;
  double most_valid = HUGE_VAL;
  bool is_matlab = false;  // Its writer shows the axes in the reverse order.
  Index block = 0;         // The samples that were unpacked at a time, if it was large and chunked.
  std::vector<std::string> remarks;  // What else the file says about its values, for the user.

  bool is_packed() const { return scale != 1 || offset != 0; }

  // Returns the size in bytes. Refuses a shape that is empty or overflows.
  Index checked_bytes(const std::string& name) const;
};

// The samples in a file. They stay as stored, and are converted when they are read.
class Array {
 public:
  // All constructors refuse values that are missing or not finite in fp32. This one reads all of
  // `source`.
  Array(Source& source, const ArrayLayout& layout)
      : Array(source.name(), layout, source.read_body(layout.checked_bytes(source.name()))) {}
  Array(std::string name, ArrayLayout layout, Source::Body body);

  const std::string& name() const { return name_; }
  const ElementType& type() const { return layout_.type; }
  const ArrayLayout& layout() const { return layout_; }
  bool is_uint8() const {
    return type().kind == ElementType::Kind::kUnsigned && type().bytes == 1 && !layout_.is_packed();
  }
  // The range that holds zero and all values, and whether all are whole.
  struct Spread {
    double least = 0;
    double most = 0;
    bool is_whole = true;
  };
  const Spread& spread() const { return spread_; }
  std::string describe() const;  // Its name, shape and type, and how it is unpacked.
  Index axes() const { return std::ssize(layout_.shape); }
  Index samples() const { return layout_.shape.front(); }
  std::vector<Index> sample_shape() const {
    return {layout_.shape.begin() + 1, layout_.shape.end()};
  }
  Index sample_size() const { return sample_size_; }

  // For an array from MATLAB: takes its first axis for the samples, or its last. The other axes
  // are then in MATLAB's order.
  void take_matlab_samples(bool along_first_axis);

  // Reads one sample's values in C order.
  void read(Index sample, Floats out, float divisor = 1) const;
  void read(Index sample, std::span<double> out) const;
  void read(Index sample, std::span<std::uint8_t> out) const;  // The array must be uint8.

  // A hash of the type, shape, block and values as they are stored. The file's name and gzip do not
  // count.
  const std::string& digest() const { return digest_; }

  // Whether the file's size or time differs from that of the last check. This is cheap.
  bool was_touched() const;
  // Fails if the values on disk are no longer those of the digest. After a touch it reads them all.
  void check_unchanged() const;
  [[noreturn]] void fail_as_changed() const;

 private:
  template <class Out>
  void convert(Index sample, std::span<Out> out, Out divisor) const;
  void check_values();
  std::string hash() const { return Digest().add(header_).add(body_.bytes).hex(); }

  std::string name_;
  ArrayLayout layout_;
  Index sample_size_ = 1;
  Source::Body body_;
  std::vector<Index> stored_shape_;
  std::string header_;  // What the digest covers beside the values.
  std::string digest_;
  Spread spread_;
  mutable std::pair<Index, Index> stamp_;
  Index sample_stride_;
  std::vector<Index>
      offsets_;  // Of each value from the start of its sample, unless they are in C order.
};

// Reads IDX and .npy, gzipped or not, and FILE:NAME in HDF5 and .npz, whatever the extension.
// With `raw_values`, an HDF5 file's attributes and unwritten chunks are not looked at.
Array load_array(const Path& path, bool raw_values = false);

// Guesses the file type from its first bytes, and says what to do about it. Empty if unknown.
std::string_view advice_on(std::string_view start);

// Refuses a file that starts like a known binary format. `wanted` names the expected format.
void check_not_binary(const std::string& name, std::string_view start, std::string_view wanted);

// Whether load_array would know the format.
bool holds_arrays(const Path& path);

namespace hdf5 {
class Handle;
}

// `contents` maps the file, so that a contiguous data set is read in place. It may be empty.
Array hdf5_array(const hdf5::Handle& file, const std::string& path, const std::string& name,
                 Mapping contents, bool raw_values = true);

// Reads the bare uint16 of nanoGPT, or the token file of llm.c.
Array load_token_file(const Path& path);
bool has_token_header(std::string_view start);

Array read_array(Source& source);  // IDX or .npy.
ArrayLayout read_idx_header(Source& source);
ArrayLayout read_npy_header(Source& source);
// Always 128 bytes. `type` is as in f4, and NumPy takes the mark for a comment.
std::string npy_header(std::string_view type, const std::vector<Index>& shape,
                       std::string_view mark);
bool has_npy_mark(const Path& path, std::string_view mark);

}  // namespace lockstep::io
