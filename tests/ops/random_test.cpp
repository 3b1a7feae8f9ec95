#include "ops/random.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace lockstep::test {
namespace {

TEST(Key, GivesSplitMix64sPublishedSequence) {
  EXPECT_EQ(Key(1234567).bits(0), 6457827717110365317ULL);
  EXPECT_EQ(Key(1234567).bits(1), 3203168211198807973ULL);
}

TEST(Permutation, VisitsEveryIndexOnce) {
  for (const Index size : {1, 2, 3, 16, 17, 1000, 65537}) {
    const Permutation permutation(Key(size), size);
    std::vector<Index> all(size);
    std::iota(all.begin(), all.end(), 0);
    std::vector<Index> visited(size);
    for (Index i = 0; i < size; ++i) visited[i] = permutation[i];
    std::ranges::sort(visited);
    EXPECT_EQ(visited, all);
  }
}

TEST(Permutation, PutsEveryIndexFirstEquallyOften) {
  std::vector<int> firsts(10);
  for (int epoch = 0; epoch < 20000; ++epoch) ++firsts[Permutation(Key(1).with(epoch), 10)[0]];
  for (const int count : firsts) EXPECT_NEAR(count, 2000, 170);  // Four deviations.
}

}  // namespace
}  // namespace lockstep::test
