#include "collectives/outer/sparse.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace lockstep::outer {
namespace {

using Magnitudes = std::array<float, 2>;

// Where the fields of a chunk start, in bits.
struct SparseFields {
  SparseFields(Index values, Index kept)
      : low_bits(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(values / kept))) - 1),
        lows(kCodes + 2 * kept),
        highs(lows + low_bits * kept),
        end(highs + kept + ((values - 1) >> low_bits)) {}

  static constexpr Index kCodes = 8 * sizeof(Magnitudes);
  int low_bits;
  Index lows;
  Index highs;
  Index end;
};

void put_bits(Bytes wire, Index at, Index value, int count) {
  for (int i = 0; i < count; ++i, ++at)
    wire[at / 8] |= static_cast<std::byte>(((value >> i) & 1) << (at % 8));
}

Index get_bits(ConstBytes wire, Index at, int count) {
  Index value = 0;
  for (int i = 0; i < count; ++i, ++at)
    value |= ((std::to_integer<Index>(wire[at / 8]) >> (at % 8)) & 1) << i;
  return value;
}

// In rising order. Of equal values the later ones are taken.
std::vector<std::uint32_t> indices_of_largest(ConstFloats values, Index kept) {
  // A histogram of the leading bits leaves only a few more candidates than are kept.
  constexpr int kShift = 21;
  const auto magnitude = [&](size_t i) {
    return std::bit_cast<std::uint32_t>(values[i]) << 1 >> 1;
  };
  std::array<std::uint16_t, 1U << (31 - kShift)> counts{};
  for (size_t i = 0; i < values.size(); ++i) ++counts[magnitude(i) >> kShift];
  std::uint32_t bin = counts.size();
  for (Index above = 0; above < kept;) above += counts[--bin];
  const std::uint32_t least = std::max(1U, bin << kShift);
  std::vector<std::uint64_t> keys;
  for (size_t i = 0; i < values.size(); ++i) {
    if (magnitude(i) >= least) keys.push_back(std::uint64_t{magnitude(i)} << 32 | i);
  }
  std::uint64_t smallest = 0;
  if (std::ssize(keys) > kept) {
    std::vector<std::uint64_t> ranked = keys;
    std::nth_element(ranked.begin(), ranked.end() - kept, ranked.end());
    smallest = *(ranked.end() - kept);
  }
  std::vector<std::uint32_t> indices;
  for (const std::uint64_t key : keys) {
    if (key >= smallest) indices.push_back(static_cast<std::uint32_t>(key));
  }
  return indices;
}

// Lloyd's iteration for two levels.
Magnitudes fit_magnitudes(ConstFloats values, std::span<const std::uint32_t> indices) {
  Magnitudes levels{};
  for (int iteration = 0; iteration < 4; ++iteration) {
    std::array<double, 2> sums{};
    std::array<double, 2> counts{};
    for (const std::uint32_t index : indices) {
      const float size = std::abs(values[index]);
      const size_t level = size > (levels[0] + levels[1]) / 2 ? 1 : 0;
      sums[level] += size;
      ++counts[level];
    }
    for (const size_t level : {0, 1}) {
      const size_t used = counts[level] > 0 ? level : 1 - level;
      levels[level] = static_cast<float>(sums[used] / std::max(1.0, counts[used]));
    }
  }
  return levels;
}

}  // namespace

Index sparse_bytes(Index values, Index kept) { return ceil_div(SparseFields(values, kept).end, 8); }

void encode_sparse(ConstFloats values, Index kept, Bytes wire) {
  const SparseFields fields(std::ssize(values), kept);
  const std::vector<std::uint32_t> indices = indices_of_largest(values, kept);
  const Magnitudes levels = fit_magnitudes(values, indices);
  std::ranges::fill(wire, std::byte{});
  std::memcpy(wire.data(), levels.data(), sizeof(levels));
  for (Index i = 0; const std::uint32_t index : indices) {
    const bool is_large = std::abs(values[index]) > (levels[0] + levels[1]) / 2;
    put_bits(wire, SparseFields::kCodes + 2 * i, (values[index] < 0 ? 1 : 0) + (is_large ? 2 : 0),
             2);
    put_bits(wire, fields.lows + fields.low_bits * i, index, fields.low_bits);
    put_bits(wire, fields.highs + (index >> fields.low_bits) + i, 1, 1);
    ++i;
  }
}

bool decode_sparse(ConstBytes wire, Index kept, Floats values) {
  const SparseFields fields(std::ssize(values), kept);
  Magnitudes levels{};
  std::memcpy(levels.data(), wire.data(), sizeof(levels));
  std::ranges::fill(values, 0.0F);
  Index i = 0;
  Index previous = -1;
  for (Index at = fields.highs; at < fields.end; ++at) {
    if (get_bits(wire, at, 1) == 0) continue;
    if (i == kept) return false;
    const Index index = (at - fields.highs - i) << fields.low_bits |
                        get_bits(wire, fields.lows + fields.low_bits * i, fields.low_bits);
    if (index <= previous || index >= std::ssize(values)) return false;
    const Index code = get_bits(wire, SparseFields::kCodes + 2 * i++, 2);
    values[previous = index] = code % 2 == 0 ? levels[code / 2] : -levels[code / 2];
  }
  return true;
}

}  // namespace lockstep::outer
