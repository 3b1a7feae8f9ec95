#include "src/infer/int8/calibration.h"

#include <cmath>

namespace lockstep {
namespace {

// The Kullback-Leibler divergence between the values, clipped to the first `kept` bins, and those
// bins as `levels` codes give them back.
double divergence(const std::vector<double>& bins, Index kept, Index levels) {
  const double inside = std::accumulate(bins.begin(), bins.begin() + kept, 0.0);
  const double outside = std::accumulate(bins.begin() + kept, bins.end(), 0.0);
  const auto clipped = [&](Index bin) { return bins[bin] + (bin + 1 == kept ? outside : 0); };
  double total = 0;
  for (Index level = 0; level < levels; ++level) {
    const Range own{level * kept / levels, (level + 1) * kept / levels};
    double sum = 0;
    double used = 0;
    for (Index bin = own.begin; bin < own.end; ++bin) {
      sum += bins[bin];
      used += clipped(bin) > 0 ? 1 : 0;
    }
    for (Index bin = own.begin; bin < own.end; ++bin) {
      const double share = clipped(bin) / (inside + outside);
      if (share > 0) total += share * std::log(share * used * inside / std::max(sum, 0.01));
    }
  }
  return total;
}

}  // namespace

void Calibration::widen(ConstFloats values) {
  for (const float value : values) {
    if (!std::isfinite(value)) fail("the model gives values that are not finite on these samples.");
    range_ = {std::min(range_.low, value), std::max(range_.high, value)};
  }
}

// Zero has an exact code, and after relu there is so much of it that it would decide everything.
void Calibration::count(ConstFloats values) {
  for (const float value : values) {
    if (value != 0)
      ++bins_[std::min(kBins - 1, static_cast<Index>(std::abs(value) / largest() * kBins))];
  }
}

ValueRange Calibration::range_by_entropy() const {
  // An even background gives many equal values, whose spikes no choice of range should follow.
  std::vector<double> bins = bins_;
  for (Index bin = 1; bin + 1 < kBins; ++bin) {
    if (const double beside = std::max(bins_[bin - 1], bins_[bin + 1]); beside > 0)
      bins[bin] = std::min(bins_[bin], 2 * beside);
  }
  const Index levels = range_.low < 0 ? 128 : 255;
  const double most_clipped = 0.01 * std::accumulate(bins.begin(), bins.end(), 0.0);
  std::pair best(divergence(bins, kBins, levels), kBins);
  double clipped = 0;
  for (Index kept = kBins - 1; kept >= levels && (clipped += bins[kept]) < most_clipped; --kept)
    best = std::min(best, {divergence(bins, kept, levels), kept});
  const float limit = largest() * static_cast<float>(best.second) / kBins;
  return {std::max(range_.low, -limit), std::min(range_.high, limit)};
}

}  // namespace lockstep
