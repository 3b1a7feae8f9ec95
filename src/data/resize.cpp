#include "src/data/resize.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lockstep {
namespace {

constexpr int kWeightBits = 15;
constexpr std::uint32_t kHalfUnit = 1U << (kWeightBits - 1);

// For each output pixel along one axis, the input pixels that it reads, and their weights.
class ResizeFilter {
 public:
  ResizeFilter(double start, double length, Index inputs, Index outputs) {
    const double scale = length / static_cast<double>(outputs);
    const double reach = std::max(1.0, scale);
    stride_ = 2 * static_cast<Index>(std::ceil(reach)) + 1;
    weights_.resize(outputs * stride_);
    for (Index output = 0; output < outputs; ++output) {
      const double centre = start + (static_cast<double>(output) + 0.5) * scale;
      const Range read{std::max<Index>(0, std::llround(centre - reach)),
                       std::min<Index>(inputs, std::llround(centre + reach))};
      const auto triangle = [&](Index input) {
        return std::max(0.0, 1 - std::abs(static_cast<double>(input) + 0.5 - centre) / reach);
      };
      double total = 0;
      for (Index input = read.begin; input < read.end; ++input) total += triangle(input);
      // Rounding the running sum makes the weights add up to exactly one.
      double sum = 0;
      Index given = 0;
      for (Index input = read.begin; input < read.end; ++input) {
        sum += triangle(input);
        const Index upto = std::llround(sum / total * (1 << kWeightBits));
        weights_[output * stride_ + input - read.begin] = upto - std::exchange(given, upto);
      }
      reads.push_back(read);
    }
  }

  const std::uint16_t* weights_of(Index output) const { return &weights_[output * stride_]; }

  std::vector<Range> reads;

 private:
  Index stride_;
  std::vector<std::uint16_t> weights_;
};

void add_line(const std::uint8_t* __restrict line, std::uint16_t weight,
              std::uint32_t* __restrict sums, Index count) {
  for (Index i = 0; i < count; ++i) sums[i] += std::uint32_t{line[i]} * weight;
}

}  // namespace

// Lines are merged first, since that pass works on whole vectors and leaves less for the other.
void resize(const io::Picture& picture, const Cutout& cutout, Sides size,
            std::span<std::uint8_t> rgb) {
  const ResizeFilter down(cutout.start[0], cutout.length[0], picture.height, size[0]);
  const ResizeFilter across(cutout.start[1], cutout.length[1], picture.width, size[1]);
  const Range columns{across.reads.front().begin, across.reads.back().end};
  std::vector<std::uint32_t> line(3 * columns.size());
  std::uint8_t* out = rgb.data();
  for (Index y = 0; y < size[0]; ++y) {
    std::ranges::fill(line, kHalfUnit);
    const Range rows = down.reads[y];
    for (Index row = 0; row < rows.size(); ++row)
      add_line(&picture.rgb[3 * ((rows.begin + row) * picture.width + columns.begin)],
               down.weights_of(y)[row], line.data(), std::ssize(line));
    for (std::uint32_t& sum : line) sum >>= kWeightBits;
    for (Index x = 0; x < size[1]; ++x) {
      const std::uint32_t* pixel = &line[3 * (across.reads[x].begin - columns.begin)];
      std::array sums{kHalfUnit, kHalfUnit, kHalfUnit};
      for (const std::uint16_t weight : std::span(across.weights_of(x), across.reads[x].size())) {
        for (std::uint32_t& sum : sums) sum += *pixel++ * weight;
      }
      for (const std::uint32_t sum : sums) *out++ = sum >> kWeightBits;
    }
  }
}

}  // namespace lockstep
