#pragma once

#include <bit>
#include <span>
#include <string>
#include <vector>

#include "io/source.h"

namespace lockstep::io {

struct ElementType {
  enum class Kind { kUnsigned, kSigned, kFloat, kBool };
  Kind kind = Kind::kUnsigned;
  int bytes = 1;
  std::endian order = std::endian::little;

  std::string name() const;  // As NumPy has it: uint8, float32.
};

struct ArrayLayout {
  ElementType type;
  std::vector<Index> shape;  // The first axis counts samples.
  bool fortran_order = false;
};

// The samples in a file. They stay as stored, and are converted when they are read.
class Array {
 public:
  // Takes the rest of the source as the values, and refuses any that is not a finite fp32 number.
  Array(Source& source, ArrayLayout layout);

  const std::string& name() const { return name_; }
  const ElementType& type() const { return layout_.type; }
  Index axes() const { return std::ssize(layout_.shape); }
  Index samples() const { return layout_.shape.front(); }
  std::vector<Index> sample_shape() const {
    return {layout_.shape.begin() + 1, layout_.shape.end()};
  }
  Index sample_size() const { return sample_size_; }

  // One sample's values in C order.
  void read(Index sample, Floats out, float divisor = 1) const;
  void read(Index sample, std::span<double> out) const;

  // Of the type, the shape and the stored values; packing and the file's name make no difference.
  std::string digest() const;

 private:
  template <class Out>
  void convert(Index sample, std::span<Out> out, Out divisor) const;
  void check_finite() const;

  std::string name_;
  ArrayLayout layout_;
  Index sample_size_ = 1;
  Source::Body body_;
  std::vector<Index> fortran_offsets_;  // Of each value of a sample, from its first.
};

// Reads any of the formats below, gzipped or not, going by contents and not by name.
Array load_array(const Path& path);

// What a file that starts so seems to be, and what to do about it. Empty if that is unknown.
std::string_view advice_on(std::string_view start);

ArrayLayout read_idx_header(Source& source);
ArrayLayout read_npy_header(Source& source);

}  // namespace lockstep::io
