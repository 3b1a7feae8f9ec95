#include "io/array.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "io/digest.h"
#include "ops/error.h"
#include "ops/half.h"
#include "ops/text.h"

namespace lockstep::io {
namespace {

using Kind = ElementType::Kind;

struct Half {
  std::uint16_t bits;
  explicit operator float() const { return from_fp16(bits); }
  explicit operator double() const { return from_fp16(bits); }
};

template <class T, bool kSwap>
struct Stored {
  static T load(const std::byte* values, Index i) {
    std::array<std::byte, sizeof(T)> bytes;
    std::memcpy(bytes.data(), values + i * sizeof(T), sizeof(T));
    if constexpr (kSwap) std::reverse(bytes.begin(), bytes.end());
    return std::bit_cast<T>(bytes);
  }
};

// Calls visit(Stored<...>{}) for the type's own reader.
template <class Visit>
void visit_type(const ElementType& type, const Visit& visit) {
  const auto among = [&]<class... T>(T... /*candidates*/) {
    const auto consider = [&]<class U>(U /*candidate*/) {
      if (type.bytes != sizeof(U)) return;
      type.order == std::endian::native ? visit(Stored<U, false>{}) : visit(Stored<U, true>{});
    };
    (consider(T{}), ...);
  };
  if (type.kind == Kind::kFloat) {
    among(Half{}, float{}, double{});
  } else if (type.kind == Kind::kSigned) {
    among(std::int8_t{}, std::int16_t{}, std::int32_t{}, std::int64_t{});
  } else {
    among(std::uint8_t{}, std::uint16_t{}, std::uint32_t{}, std::uint64_t{});
  }
}

std::vector<Index> fortran_offsets(std::span<const Index> shape) {
  std::vector<Index> offsets{0};
  Index stride = shape.front();
  for (const Index extent : shape.subspan(1)) {
    std::vector<Index> finer;
    finer.reserve(offsets.size() * extent);
    for (const Index offset : offsets) {
      for (Index i = 0; i < extent; ++i) finer.push_back(offset + i * stride);
    }
    offsets = std::move(finer);
    stride *= extent;
  }
  return offsets;
}

}  // namespace

std::string ElementType::name() const {
  if (kind == Kind::kBool) return "bool";
  return fmt::format("{}{}",
                     kind == Kind::kFloat    ? "float"
                     : kind == Kind::kSigned ? "int"
                                             : "uint",
                     8 * bytes);
}

Array::Array(Source& source, ArrayLayout layout)
    : name_(source.name()), layout_(std::move(layout)) {
  const std::vector<Index>& shape = layout_.shape;
  if (shape.empty()) refuse("{} holds a single number, not a list of samples.", name_);
  Index bytes = layout_.type.bytes;
  for (const Index extent : shape) {
    if (extent == 0) refuse("{} holds no values: its shape is {}.", name_, format_shape(shape));
    if (__builtin_mul_overflow(bytes, extent, &bytes)) {
      refuse("{} is damaged: its header claims the shape {}, more than any file holds.", name_,
             printable(format_shape(shape)));
    }
  }
  sample_size_ = bytes / layout_.type.bytes / samples();
  body_ = source.read_body(bytes);
  if (layout_.fortran_order) fortran_offsets_ = fortran_offsets(shape);
  if (layout_.type.kind == Kind::kFloat) check_finite();
}

void Array::check_finite() const {
  visit_type(layout_.type, [&](auto stored) {
    for (Index i = 0; i < samples() * sample_size_; ++i) {
      const auto value = static_cast<double>(stored.load(body_.bytes.data(), i));
      if (std::abs(value) <= std::numeric_limits<float>::max()) continue;
      refuse("{}: sample {} (counting from 0) holds {}.", name_,
             layout_.fortran_order ? i % samples() : i / sample_size_,
             std::isnan(value)   ? "a NaN"
             : std::isinf(value) ? "an infinity"
                                 : fmt::format("{}, which is too large for fp32", value));
    }
  });
}

template <class Out>
void Array::convert(Index sample, std::span<Out> out, Out divisor) const {
  visit_type(layout_.type, [&, values = body_.bytes.data(), size = sample_size_](auto stored) {
    if (layout_.fortran_order) {
      for (Index i = 0; i < size; ++i) {
        out[i] = static_cast<Out>(stored.load(values, sample + fortran_offsets_[i])) / divisor;
      }
    } else {
      for (Index i = 0; i < size; ++i) {
        out[i] = static_cast<Out>(stored.load(values, sample * size + i)) / divisor;
      }
    }
  });
}

void Array::read(Index sample, Floats out, float divisor) const { convert(sample, out, divisor); }
void Array::read(Index sample, std::span<double> out) const { convert(sample, out, 1.0); }

std::string Array::digest() const {
  const bool swapped = type().bytes > 1 && type().order == std::endian::big;
  return Digest()
      .add(fmt::format("{} {} {} {}", type().name(), format_shape(layout_.shape), swapped,
                       layout_.fortran_order))
      .add(body_.bytes)
      .hex();
}

}  // namespace lockstep::io
