#pragma once

#include <type_traits>

#include "ops/base/types.h"
#include "ops/half.h"

namespace lockstep {

enum class DType : std::uint8_t { kFp32, kBf16, kFp16 };

// The 16-bit elements are only stored. All arithmetic on them is done in fp32.
enum class Bf16 : std::uint16_t {};
enum class Fp16 : std::uint16_t {};

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, Bf16>   ? DType::kBf16
                           : std::is_same_v<T, Fp16> ? DType::kFp16
                                                     : DType::kFp32;

template <class T>
concept Element = std::is_same_v<T, float> || std::is_same_v<T, Bf16> || std::is_same_v<T, Fp16>;

constexpr Index element_bytes(DType type) { return type == DType::kFp32 ? 4 : 2; }

// In bytes. No kernel gains from a stricter alignment than this.
constexpr Index kWidestAccess = 16;

[[noreturn]] void fail_tensor_check(const char* requirement);

// Guards against a fault in Lockstep itself, never against a user's input.
LOCKSTEP_PORTABLE void check_tensor(bool holds, [[maybe_unused]] const char* requirement) {
#ifdef __CUDA_ARCH__
  if (!holds) __trap();
#else
  if (!holds) [[unlikely]]
    fail_tensor_check(requirement);
#endif
}

// A view of memory on any device, which it does not own. Its shape is a matrix: the last axis gives
// the columns and all others are folded into the rows, so (B, T, C) is (B * T, C). Only kernels
// look at the values.
template <class Byte>
struct BasicTensor {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  BasicTensor() = default;
  constexpr BasicTensor(Byte* first, DType element, Index row_count, Index column_count)
      : data(first), rows(row_count), columns(column_count), stride(column_count), type(element) {}

  // An array is one row.
  template <class T>
  requires Element<std::remove_const_t<T>> && std::is_convertible_v < T*, Like<void>
  * > BasicTensor(std::span<T> values)
      : BasicTensor(reinterpret_cast<Byte*>(values.data()), kDTypeOf<std::remove_const_t<T>>, 1,
                    std::ssize(values)) {}

  template <class Other>
  requires std::is_convertible_v<Other*, Byte*>
  constexpr BasicTensor(const BasicTensor<Other>& other)
      : data(other.data),
        rows(other.rows),
        columns(other.columns),
        stride(other.stride),
        type(other.type),
        is_padded(other.is_padded) {}

  constexpr Index size() const { return rows * columns; }
  constexpr bool empty() const { return columns == 0 || rows == 0; }
  constexpr bool is_contiguous() const { return stride == columns || rows <= 1; }
  constexpr bool is_16_bit() const { return type != DType::kFp32; }
  constexpr Extent extent(Index cost = 1) const { return {rows, columns, cost}; }
  // The alignment of `data` in bytes, up to kWidestAccess.
  Index alignment() const {
    return Index{1} << std::countr_zero(reinterpret_cast<std::uintptr_t>(data) | kWidestAccess);
  }

  // Returns the start of a row, and checks that the element type is T.
  template <Element T>
  LOCKSTEP_PORTABLE Like<T>* get(Index row = 0) const {
    check_tensor(type == kDTypeOf<T>, "another element type");
    return reinterpret_cast<Like<T>*>(data) + row * stride;
  }

  constexpr Byte* address(Index row, Index column) const {
    return data + (row * stride + column) * element_bytes(type);
  }

  // Reads one element of any type. Kernels load vectors instead: see ops/math/README.md.
  LOCKSTEP_PORTABLE float read(Index row, Index column) const {
    if (type == DType::kFp32) return get<float>(row)[column];
    const std::uint16_t bits = *reinterpret_cast<const std::uint16_t*>(address(row, column));
    return type == DType::kBf16 ? from_bf16(bits) : from_fp16(bits);
  }
  LOCKSTEP_PORTABLE void write(Index row, Index column, float value) const {
    if (type == DType::kFp32) return void(get<float>(row)[column] = value);
    *reinterpret_cast<std::uint16_t*>(address(row, column)) =
        type == DType::kBf16 ? to_bf16(value) : to_fp16(value);
  }

  // A part of an empty tensor is empty, so that an optional operand can be cut like the others.
  BasicTensor block(Range some_rows, Range some_columns) const {
    if (empty()) return {};
    check_tensor(some_rows.end <= rows && some_columns.end <= columns, "a larger shape");
    BasicTensor part(address(some_rows.begin, some_columns.begin), type, some_rows.size(),
                     some_columns.size());
    part.stride = stride;
    part.is_padded = is_padded && part.columns == columns;
    return part;
  }
  BasicTensor row_range(Range some) const { return block(some, {0, columns}); }
  BasicTensor column_range(Range some) const { return block({0, rows}, some); }
  BasicTensor row(Index number) const { return row_range({number, number + 1}); }

  // The same values, in rows of another length.
  BasicTensor with_columns(Index count) const {
    if (empty()) return {};
    if (count == columns && !is_contiguous()) return *this;
    check_tensor(is_contiguous() && size() % count == 0, "a shape that can be changed");
    return {data, type, size() / count, count};
  }
  BasicTensor flat() const { return with_columns(size()); }

  std::span<Byte> bytes() const {
    check_tensor(is_contiguous(), "rows that lie side by side");
    return {data, static_cast<size_t>(size() * element_bytes(type))};
  }

  Byte* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;  // Elements from one row to the next.
  DType type = DType::kFp32;
  // If set, the gaps between rows are padding, which any op may overwrite.
  bool is_padded = false;
};

// Tensor cores need row lengths that are multiples of 8. Any other length is padded to a multiple
// of 64, which is fastest.
constexpr Index padded_length(Index values) {
  return values % 8 == 0 ? values : round_up(values, 64);
}

// These convert between fp32 and a 16-bit type in host memory.
void narrow_values(ConstFloats values, DType type, std::span<std::uint16_t> halves);
void widen_values(std::span<const std::uint16_t> halves, DType type, Floats values);

using Tensor = BasicTensor<std::byte>;
using ConstTensor = BasicTensor<const std::byte>;

}  // namespace lockstep
