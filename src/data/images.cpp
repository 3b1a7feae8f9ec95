#include "src/data/images.h"

#include <cmath>

namespace lockstep {

Normalization measure_channels(const Dataset& data, const Shape& shape) {
  constexpr Index kEnoughValues = Index{1} << 26;
  const Index channels = shape.size() == 2 ? 1 : shape.back();
  const Index samples = std::min(data.size(), ceil_div(kEnoughValues, size_of(shape)));
  std::vector<float> values(size_of(shape));
  std::vector<float> origin;  // Subtracting a value of the data avoids cancellation.
  std::vector<double> sums(channels);
  std::vector<double> squares(channels);
  for (Index i = 0; i < samples; ++i) {
    data.read(piece_of({0, data.size()}, i, samples).begin, {.inputs = values}, 0);
    if (i == 0) origin.assign(values.begin(), values.begin() + channels);
    for (size_t pixel = 0; pixel < values.size(); pixel += channels) {
      for (Index channel = 0; channel < channels; ++channel) {
        const double value = static_cast<double>(values[pixel + channel]) - origin[channel];
        sums[channel] += value;
        squares[channel] += value * value;
      }
    }
  }
  const Index count = samples * size_of(shape) / channels;
  Normalization found;
  for (Index channel = 0; channel < channels; ++channel) {
    const double shift = sums[channel] / static_cast<double>(count);
    const auto deviation = static_cast<float>(
        std::sqrt(squares[channel] / static_cast<double>(count) - shift * shift));
    found.mean.push_back(static_cast<float>(origin[channel] + shift));
    found.deviation.push_back(std::isnormal(deviation) ? deviation : 1);
  }
  return found;
}

void normalize(const Normalization& normalization, Floats values) {
  const size_t channels = normalization.mean.size();
  for (size_t channel = 0; channel < channels; ++channel) {
    const float mean = normalization.mean[channel];
    const float scale = 1 / normalization.deviation[channel];
    for (size_t i = channel; i < values.size(); i += channels)
      values[i] = (values[i] - mean) * scale;
  }
}

}  // namespace lockstep
