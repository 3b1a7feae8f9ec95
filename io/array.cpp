#include "io/array.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "io/file_watch.h"
#include "ops/base/digest.h"
#include "ops/base/error.h"
#include "ops/base/text.h"
#include "ops/half.h"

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

// Calls visit(Stored<...>{}) with the reader for this element type.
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

// For a sample of this shape in Fortran order, whose first axis has this stride.
std::vector<Index> fortran_offsets(const std::vector<Index>& shape, Index stride) {
  std::vector<Index> offsets{0};
  for (const Index extent : shape) {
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

Index ArrayLayout::checked_bytes(const std::string& name) const {
  if (shape.empty()) refuse("{} holds a single number, not a list of samples.", name);
  Index bytes = type.bytes;
  for (const Index extent : shape) {
    if (extent == 0) refuse("{} holds no values: its shape is {}.", name, format_shape(shape));
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) {
      refuse("{} is damaged: its header claims the shape {}, more than any file holds.", name,
             printable(format_shape(shape)));
    }
  }
  return bytes;
}

Array::Array(std::string name, ArrayLayout layout, Source::Body body)
    : name_(std::move(name)),
      layout_(std::move(layout)),
      sample_size_(layout_.checked_bytes(name_) / type().bytes / samples()),
      body_(std::move(body)),
      stored_shape_(layout_.shape),
      header_(fmt::format("{} {} {} {}", type().name(), format_shape(layout_.shape),
                          type().bytes > 1 && type().order == std::endian::big,
                          layout_.fortran_order)),
      sample_stride_(layout_.fortran_order ? 1 : sample_size_) {
  if (layout_.fortran_order) offsets_ = fortran_offsets(sample_shape(), samples());
  if (layout_.is_packed()) header_ += fmt::format(" * {} + {} ", layout_.scale, layout_.offset);
  if (layout_.block > 0) header_ += std::to_string(layout_.block);
  if (const FileWatch* watch = body_.memory.watch()) stamp_ = watch->stamp();
  check_values();
  digest_ = hash();
}

void Array::take_matlab_samples(bool along_first_axis) {
  const Index values = samples() * sample_size_;
  std::vector<Index>& shape = layout_.shape = {stored_shape_.rbegin(), stored_shape_.rend()};
  if (!along_first_axis) std::rotate(shape.begin(), shape.end() - 1, shape.end());
  sample_size_ = values / samples();
  sample_stride_ = along_first_axis ? 1 : sample_size_;
  offsets_ = fortran_offsets(sample_shape(), along_first_axis ? samples() : 1);
  std::erase_if(layout_.remarks,
                [](const std::string& remark) { return remark.ends_with("in MATLAB"); });
  layout_.remarks.push_back(
      fmt::format("samples along its {} axis in MATLAB", along_first_axis ? "first" : "last"));
}

void Array::check_values() {
  const bool has_range = layout_.least_valid > -HUGE_VAL || layout_.most_valid < HUGE_VAL;
  if (is_uint8() && layout_.missing.empty() && !has_range) {
    std::uint8_t most = 0;
    for (const std::byte value : body_.bytes)
      most = std::max(most, std::to_integer<std::uint8_t>(value));
    spread_.most = most;
    return;
  }
  visit_type(layout_.type, [&, count = samples() * sample_size_](auto stored) {
    Spread spread;
    for (Index i = 0; i < count; ++i) {
      const auto raw = static_cast<double>(stored.load(body_.bytes.data(), i));
      const double value = raw * layout_.scale + layout_.offset;
      spread = {std::min(spread.least, value), std::max(spread.most, value),
                spread.is_whole && value == std::floor(value)};
      const bool is_marked = std::ranges::count(layout_.missing, raw) > 0;
      const bool is_outside = raw < layout_.least_valid || raw > layout_.most_valid;
      if (std::abs(value) <= std::numeric_limits<float>::max() && !is_marked && !is_outside)
        continue;
      refuse(
          "{}: {} {} (counting from 0) holds {}.", name_, layout_.is_matlab ? "column" : "sample",
          layout_.fortran_order ? i % samples() : i / sample_size_,
          is_marked ? fmt::format("{:.7g}, which the file's _FillValue or missing_value marks as "
                                  "missing or never written",
                                  raw)
          : is_outside
              ? fmt::format(
                    "{:.7g}, which the file's valid_range, valid_min or valid_max marks as missing",
                    raw)
          : std::isnan(value) ? "a NaN"
          : std::isinf(value) ? "an infinity"
                              : fmt::format("{}, which is too large for fp32", value));
    }
    spread_ = spread;
  });
}

std::string Array::describe() const {
  std::string text = fmt::format("{}: {} of {}", name_, format_shape(layout_.shape), type().name());
  if (layout_.is_packed())
    text += fmt::format("; unpacked with scale_factor {} and add_offset {}", layout_.scale,
                        layout_.offset);
  for (const std::string& remark : layout_.remarks) text += "; " + remark;
  return text;
}

bool Array::was_touched() const {
  const FileWatch* watch = body_.memory.watch();
  return watch != nullptr && (watch->stamp() != stamp_ || watch->was_cut());
}

// Clusters purge files that look unused, so people touch them. That must not end a run.
void Array::check_unchanged() const {
  if (!was_touched()) return;
  const FileWatch& watch = *body_.memory.watch();
  stamp_ = watch.stamp();
  if (!watch.was_cut() && hash() == digest_ && !watch.was_cut()) return;
  fail_as_changed();
}

void Array::fail_as_changed() const {
  fail(
      "{} was changed or cut short while it was being read. Nothing that came of it was saved. "
      "Restore the file, and run the command again.",
      name_);
}

template <class Out>
void Array::convert(Index sample, std::span<Out> out, Out divisor) const {
  visit_type(layout_.type, [&, values = body_.bytes.data(), first = sample * sample_stride_,
                            size = sample_size_](auto stored) {
    if (offsets_.empty() && !layout_.is_packed()) {
      for (Index i = 0; i < size; ++i)
        out[i] = static_cast<Out>(stored.load(values, first + i)) / divisor;
      return;
    }
    for (Index i = 0; i < size; ++i) {
      const auto raw =
          static_cast<double>(stored.load(values, first + (offsets_.empty() ? i : offsets_[i])));
      out[i] = static_cast<Out>(layout_.is_packed() ? raw * layout_.scale + layout_.offset : raw) /
               divisor;
    }
  });
}

void Array::read(Index sample, Floats out, float divisor) const { convert(sample, out, divisor); }
void Array::read(Index sample, std::span<double> out) const { convert(sample, out, 1.0); }

void Array::read(Index sample, std::span<std::uint8_t> out) const {
  const std::byte* first = &body_.bytes[sample * sample_stride_];
  if (offsets_.empty()) return void(std::memcpy(out.data(), first, sample_size_));
  for (Index i = 0; i < sample_size_; ++i)
    out[i] = std::to_integer<std::uint8_t>(first[offsets_[i]]);
}

}  // namespace lockstep::io
