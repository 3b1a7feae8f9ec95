#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Marks a function that kernels on either device may call.
#ifdef __CUDACC__
#define LOCKSTEP_PORTABLE __host__ __device__ inline
#else
#define LOCKSTEP_PORTABLE inline
#endif

namespace lockstep {

using Index = std::int64_t;

// Arrays on any device. Only kernels, and host code that owns a HostBuffer, look inside.
using Floats = std::span<float>;
using ConstFloats = std::span<const float>;
using ConstIndices = std::span<const Index>;
using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

constexpr float kLowest = -3.4028235e38F;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool contains(Index index) const { return index >= begin && index < end; }
  bool operator==(const Range&) const = default;
};

// The elements of an op that treats each of them independently. ops/math/ has its `apply`.
struct Extent {
  Index rows;
  Index columns;
  Index cost = 1;  // Of one element, in loads and stores.
};

template <class T>
concept RowOp = requires(const T& op) {
  op.extent();
};

// An op that needs sums over each of its rows.
template <class T>
concept WholeRowOp = requires(const T& op) {
  op.whole_rows();
};

template <class T>
std::span<T> slice(std::span<T> values, Range range) {
  return values.subspan(range.begin, range.size());
}

// Calls `visit` for consecutive ranges of at most `longest` that cover 0 .. length-1.
template <class Visit>
void for_each_piece(Index length, Index longest, const Visit& visit) {
  for (Index begin = 0; begin < length; begin += longest)
    visit(Range{begin, length - begin < longest ? length : begin + longest});
}

// Piece `part` of `whole` when it is cut into `parts` pieces, as evenly as multiples of `unit`
// allow.
constexpr Range piece_of(Range whole, Index part, Index parts, Index unit = 1) {
  const Index units = ceil_div(whole.size(), unit);
  const auto edge = [&](Index i) {
    const Index at =
        whole.begin + (units / parts * i + (i < units % parts ? i : units % parts)) * unit;
    return at < whole.end ? at : whole.end;
  };
  return {edge(part), edge(part + 1)};
}

}  // namespace lockstep
