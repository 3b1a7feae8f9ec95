#include "src/data/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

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

template <class T, class Sum>
void add_line(const T* __restrict line, std::uint16_t weight, Sum* __restrict sums, Index count) {
  for (Index i = 0; i < count; ++i) sums[i] += static_cast<Sum>(line[i]) * weight;
}

// Lines are merged first, since that pass works on whole vectors and leaves less for the other.
template <size_t kChannels, class T>
void resize_channels(const io::Picture& picture, const Cutout& cutout, Sides size, T* out) {
  using Sum = std::conditional_t<std::is_integral_v<T>, std::uint32_t, float>;
  constexpr Sum kUnit = 1 << kWeightBits;
  constexpr Sum kRounding = std::is_integral_v<T> ? kUnit / 2 : 0;
  const auto& values = std::get<std::vector<T>>(picture.values);
  const ResizeFilter down(cutout.start[0], cutout.length[0], picture.height, size[0]);
  const ResizeFilter across(cutout.start[1], cutout.length[1], picture.width, size[1]);
  const Range columns{across.reads.front().begin, across.reads.back().end};
  std::vector<Sum> line(kChannels * columns.size());
  for (Index y = 0; y < size[0]; ++y) {
    std::ranges::fill(line, kRounding);
    const Range rows = down.reads[y];
    for (Index row = 0; row < rows.size(); ++row)
      add_line(&values[kChannels * ((rows.begin + row) * picture.width + columns.begin)],
               down.weights_of(y)[row], line.data(), std::ssize(line));
    for (Sum& sum : line) sum /= kUnit;
    for (Index x = 0; x < size[1]; ++x) {
      const Sum* pixel = &line[kChannels * (across.reads[x].begin - columns.begin)];
      std::array<Sum, kChannels> sums{};
      for (const std::uint16_t weight : std::span(across.weights_of(x), across.reads[x].size())) {
        for (Sum& sum : sums) sum += *pixel++ * weight;
      }
      for (const Sum sum : sums) *out++ = static_cast<T>((sum + kRounding) / kUnit);
    }
  }
}

double bicubic(double distance) {
  return distance < 1   ? (1.5 * distance - 2.5) * distance * distance + 1
         : distance < 2 ? -0.5 * (((distance - 5) * distance + 8) * distance - 4)
                        : 0;
}

// Scales the middle axis of [lines, inputs, width].
template <class T>
std::vector<T> pillow_pass(std::span<const T> values, Index inputs, Index width, double start,
                           double length, Index outputs, bool is_bicubic) {
  constexpr double kUnit = 1 << kPillowBits;
  const Index lines = std::ssize(values) / (inputs * width);
  const double scale = length / static_cast<double>(outputs);
  const double stretch = std::max(1.0, scale);
  const double reach = is_bicubic ? 2 * stretch : stretch;
  std::vector<T> result(lines * outputs * width);
  for (Index output = 0; output < outputs; ++output) {
    const double centre = start + (static_cast<double>(output) + 0.5) * scale;
    const Range read{std::max<Index>(0, std::llround(centre - reach)),
                     std::min<Index>(inputs, std::llround(centre + reach))};
    std::vector<double> weights;
    for (Index input = read.begin; input < read.end; ++input) {
      const double distance = std::abs(static_cast<double>(input) + 0.5 - centre) / stretch;
      weights.push_back(is_bicubic ? bicubic(distance) : std::max(0.0, 1 - distance));
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double& weight : weights) weight = std::round(weight / total * kUnit) / kUnit;
    for (Index line = 0; line < lines; ++line) {
      for (Index column = 0; column < width; ++column) {
        const T* value = &values[(line * inputs + read.begin) * width + column];
        double sum = 0;
        for (size_t i = 0; i < weights.size(); ++i) sum += weights[i] * value[i * width];
        result[(line * outputs + output) * width + column] =
            static_cast<T>(std::is_integral_v<T> ? std::clamp(sum + 0.5, 0.0, 255.0) : sum);
      }
    }
  }
  return result;
}

}  // namespace

template <class T>
void resize_as_pillow(const io::Picture& picture, const Cutout& cutout, Sides size, bool is_bicubic,
                      std::span<T> out) {
  const std::vector<T> narrow =
      pillow_pass<T>(std::get<std::vector<T>>(picture.values), picture.width, picture.channels,
                     cutout.start[1], cutout.length[1], size[1], is_bicubic);
  std::ranges::copy(pillow_pass<T>(narrow, picture.height, size[1] * picture.channels,
                                   cutout.start[0], cutout.length[0], size[0], is_bicubic),
                    out.begin());
}

template <class T>
void resize(const io::Picture& picture, const Cutout& cutout, Sides size, std::span<T> out) {
  if (picture.channels == 4) return resize_channels<4>(picture, cutout, size, out.data());
  resize_channels<3>(picture, cutout, size, out.data());
}

template void resize(const io::Picture&, const Cutout&, Sides, std::span<std::uint8_t>);
template void resize(const io::Picture&, const Cutout&, Sides, Floats);
template void resize_as_pillow(const io::Picture&, const Cutout&, Sides, bool,
                               std::span<std::uint8_t>);
template void resize_as_pillow(const io::Picture&, const Cutout&, Sides, bool, Floats);

}  // namespace lockstep
