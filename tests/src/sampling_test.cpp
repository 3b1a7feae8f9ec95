#include "src/infer/sampling.h"

#include <gmock/gmock.h>

#include <cmath>

namespace lockstep {
namespace {

// How often each token is drawn from an even spread of 1,000 numbers.
std::vector<int> counts_of(const Sampling& sampling) {
  const std::vector<double> scores{std::log(0.1), std::log(0.4), std::log(0.2), std::log(0.3)};
  std::vector<int> counts(scores.size());
  for (int i = 0; i < 1000; ++i) ++counts[sampling.draw(scores, (i + 0.5) / 1000)];
  return counts;
}

TEST(Sampling, DrawsInProportionFromTheTokensThatAreLeft) {
  using testing::ElementsAre;
  EXPECT_THAT(counts_of({1}), ElementsAre(100, 400, 200, 300));
  EXPECT_THAT(counts_of({0}), ElementsAre(0, 1000, 0, 0));
  EXPECT_THAT(counts_of({0.5}), ElementsAre(33, 533, 134, 300));
  EXPECT_THAT(counts_of({1, 2}), ElementsAre(0, 571, 0, 429));
  EXPECT_THAT(counts_of({1, 0, 0.75}), ElementsAre(0, 444, 222, 334));
  EXPECT_THAT(counts_of({1, 3, 0.75}), ElementsAre(0, 571, 0, 429));
  EXPECT_THAT(counts_of({1, 0, 0.01}), ElementsAre(0, 1000, 0, 0));
}

}  // namespace
}  // namespace lockstep
