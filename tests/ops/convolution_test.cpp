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
  const std::array<Vector, 3> given{exact_values(kSamples * 20 * kFilters, 1),
                                    exact_values(kSamples * 35 * 5, 2),
                                    exact_values(30 * kFilters, 3)};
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
    for (const DType type : kTypes) {
      const DType out_type = kind == Kind::kWeightGradient ? DType::kFp32 : type;
      for (const bool whole : {true, false}) {
        const ops::Convolve op{
            kind,
            window,
            matrix(given[1], 5, type),
            matrix(given[2], kFilters, type),
            matrix(given[0], kFilters, type),
            matrix(Vector(own.size(), 9), kind == Kind::kInputGradient ? 5 : kFilters, out_type)};
        whole ? run(op)
              : lower(op, blank<std::byte>(7 * window.patch() * element_bytes(DType::kFp32)),
                      [this](const Op& part) { run(part); });
        // A pixel that several chunks reach is rounded after each.
        EXPECT_TRUE(close(download(op.out), own, 1e-6 + rounding_of(out_type), whole ? 1 : 20));
      }
    }
  }
}

// With this many pixels, some CPUs take a path of their own.
TEST_P(Convolution, TheGradientsOfManyPixelsMatchTheLoweredOnesAndAccumulate) {
  constexpr Index kSamples = 35;
  constexpr Index kFilters = 3;
  for (const auto& [type, channels] :
       {std::pair{DType::kFp32, 5}, {DType::kFp32, 48}, {DType::kBf16, 5}, {DType::kBf16, 37}}) {
    const ops::Window window{{13, 7, 3, 2, 1}, {9, 9, 4, 1, 1}, channels};
    for (const Kind kind : {Kind::kInputGradient, Kind::kWeightGradient}) {
      const auto values = [&](Index rows, Index columns, DType own) {
        return matrix(exact_values(rows * columns, rows), columns, own);
      };
      const auto gradient = [&, type = type](bool whole) {
        const ops::Convolve op{
            kind,
            window,
            values(kSamples * window.pixels_in(), window.channels, type),
            values(window.patch(), kFilters, type),
            values(kSamples * window.pixels_out(), kFilters, type),
            kind == Kind::kInputGradient
                ? values(kSamples * window.pixels_in(), window.channels, DType::kFp32)
                : values(window.patch(), kFilters, DType::kFp32),
            true};
        whole ? run(op)
              : lower(op, blank<std::byte>(2000 * window.patch()),
                      [this](const Op& part) { run(part); });
        return download(op.out);
      };
      EXPECT_TRUE(close(gradient(true), gradient(false), 1e-6));
    }
  }
}

LOCKSTEP_TEST_ON(every_device(), Convolution);

}  // namespace
}  // namespace lockstep::test
