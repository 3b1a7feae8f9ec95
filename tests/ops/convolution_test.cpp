#include "ops/lowering.h"
#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

using Kind = ops::Convolve::Kind;

class Convolution : public OnBackend {};

// The workspace holds seven patches, so its chunks end in the middle of lines and of samples.
TEST_P(Convolution, MatchesItsDefinitionWholeAndInASmallWorkspace) {
  constexpr Index kSamples = 11;
  constexpr Index kFilters = 6;
  const ops::Window window{{7, 4, 3, 2, 1}, {5, 5, 2, 1, 0}, 5};
  const std::array<Vector, 3> given{normal_values(kSamples * 20 * kFilters, 1),
                                    normal_values(kSamples * 35 * 5, 2),
                                    normal_values(30 * kFilters, 3)};
  std::array<Vector, 3> wanted{Vector(given[0].size()), Vector(given[1].size()),
                               Vector(given[2].size())};
  for (Index output = 0; output < std::ssize(given[0]); ++output) {
    const Index pixel = output / kFilters;
    for (Index k = 0; k < 30; ++k) {
      const Index y = pixel / 5 % 4 * 2 - 1 + k / 10;
      const Index x = pixel % 5 + k / 5 % 2;
      if (y < 0 || y >= 7 || x >= 5) continue;
      const Index input = ((pixel / 20 * 7 + y) * 5 + x) * 5 + k % 5;
      const Index weight = k * kFilters + output % kFilters;
      wanted[0][output] += given[1][input] * given[2][weight];
      wanted[1][input] += given[0][output] * given[2][weight];
      wanted[2][weight] += given[0][output] * given[1][input];
    }
  }
  for (const Kind kind : {Kind::kForward, Kind::kInputGradient, Kind::kWeightGradient}) {
    const Vector& own = wanted[static_cast<size_t>(kind)];
    for (const bool whole : {true, false}) {
      const ops::Convolve op{kind,
                             window,
                             kFilters,
                             kSamples,
                             upload(given[1]),
                             upload(given[2]),
                             upload(given[0]),
                             upload(Vector(own.size(), 9))};
      whole ? run(op) : lower(op, blank(7 * window.patch()), [this](const Op& part) { run(part); });
      const Vector found = download(op.out);
      for (size_t i = 0; i < own.size(); ++i) ASSERT_NEAR(found[i], own[i], 1e-4) << i;
    }
  }
}

// With this many pixels, some CPUs take a path of their own.
TEST_P(Convolution, TheInputGradientOfManyPixelsMatchesTheLoweredOne) {
  constexpr Index kSamples = 35;
  constexpr Index kFilters = 3;
  const ops::Window window{{9, 7, 3, 1, 0}, {7, 7, 4, 1, 1}, 2};
  const ops::Convolve op{
      .kind = Kind::kInputGradient,
      .window = window,
      .filters = kFilters,
      .samples = kSamples,
      .weights = upload(normal_values(window.patch() * kFilters, 1)),
      .slopes = upload(normal_values(kSamples * window.pixels_out() * kFilters, 2)),
      .out = blank(kSamples * window.pixels_in() * window.channels)};
  run(op);
  const Vector whole = download(op.out);
  lower(op, blank(500 * window.patch()), [this](const Op& part) { run(part); });
  const Vector lowered = download(op.out);
  for (size_t i = 0; i < whole.size(); ++i) ASSERT_NEAR(whole[i], lowered[i], 1e-4) << i;
}

LOCKSTEP_TEST_ON(every_device(), Convolution);

}  // namespace
}  // namespace lockstep::test
