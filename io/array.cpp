#include "io/array.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "io/digest.h"
#include "io/file_watch.h"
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

Array::Array(std::string name, ArrayLayout layout, Source::Body body,
             std::unique_ptr<BlockCache> blocks)
    : name_(std::move(name)),
      layout_(std::move(layout)),
      sample_size_(layout_.checked_bytes(name_) / type().bytes / samples()),
      body_(std::move(body)),
      blocks_(std::move(blocks)) {
  if (layout_.fortran_order) fortran_offsets_ = fortran_offsets(layout_.shape);
  if (const FileWatch* watch = body_.memory.watch()) stamp_ = watch->stamp();
  digest_ = hash([this](ConstBytes values, Index first) { check_values(values, first); });
}

// Reads all values afresh, and shows each run of them to `visit`, with its first sample.
std::string Array::hash(const std::function<void(ConstBytes, Index)>& visit) const {
  const bool swapped = type().bytes > 1 && type().order == std::endian::big;
  Digest digest;
  digest.add(fmt::format("{} {} {} {}", type().name(), format_shape(layout_.shape), swapped,
                         layout_.fortran_order));
  if (layout_.is_packed()) digest.add(fmt::format(" * {} + {} ", layout_.scale, layout_.offset));
  if (!blocks_) {
    visit(body_.bytes, 0);
    return digest.add(body_.bytes).hex();
  }
  // The blocks decide the order of samples, so they are part of what the data is.
  digest.add(std::to_string(samples_in_block()));
  for (Index first = 0; first < samples(); first += samples_in_block()) {
    const Mapping block = blocks_->read_block(first / samples_in_block());
    visit(block.bytes(), first);
    digest.add(block.bytes());
  }
  return digest.hex();
}

void Array::check_values(ConstBytes values, Index first_sample) {
  if (is_uint8() && layout_.missing.empty()) return;
  visit_type(layout_.type, [&, count = std::ssize(values) / type().bytes](auto stored) {
    Spread spread = spread_;
    for (Index i = 0; i < count; ++i) {
      const auto raw = static_cast<double>(stored.load(values.data(), i));
      const double value = raw * layout_.scale + layout_.offset;
      spread = {std::min(spread.least, value), std::max(spread.most, value),
                spread.is_whole && value == std::floor(value)};
      const bool is_missing = std::ranges::count(layout_.missing, raw) > 0;
      if (std::abs(value) <= std::numeric_limits<float>::max() && !is_missing) continue;
      refuse("{}: sample {} (counting from 0) holds {}.", name_,
             layout_.fortran_order ? i % samples() : first_sample + i / sample_size_,
             is_missing ? fmt::format("{}, which the file's _FillValue or missing_value marks as "
                                      "missing or never written",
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
  try {
    if (!watch.was_cut() && hash([](ConstBytes, Index) {}) == digest_ && !watch.was_cut()) return;
  } catch (const Error&) {  // A chunk that cannot be unpacked any more has changed too.
  }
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
  const ConstBytes all = blocks_ ? blocks_->from(std::exchange(sample, 0)) : body_.bytes;
  visit_type(layout_.type, [&, values = all.data(), size = sample_size_](auto stored) {
    if (layout_.is_packed()) {
      for (Index i = 0; i < size; ++i) {
        out[i] = static_cast<Out>(static_cast<double>(stored.load(values, sample * size + i)) *
                                      layout_.scale +
                                  layout_.offset) /
                 divisor;
      }
    } else if (layout_.fortran_order) {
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

void Array::read(Index sample, std::span<std::uint8_t> out) const {
  const ConstBytes all = blocks_ ? blocks_->from(std::exchange(sample, 0)) : body_.bytes;
  if (!layout_.fortran_order)
    return void(std::memcpy(out.data(), &all[sample * sample_size_], sample_size_));
  for (Index i = 0; i < sample_size_; ++i)
    out[i] = std::to_integer<std::uint8_t>(all[sample + fortran_offsets_[i]]);
}

}  // namespace lockstep::io
