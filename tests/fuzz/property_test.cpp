#include <gtest/gtest.h>

#include "ops/random.h"
#include "tests/fuzz/targets.h"

namespace lockstep::test {
namespace {

std::string mutated(std::string text, Key key) {
  for (std::uint64_t edit = 0; edit <= key.bits(0) % 3 && !text.empty(); ++edit) {
    const Key own = key.with(static_cast<Index>(edit));
    const size_t place = own.bits(0) % text.size();
    switch (own.bits(1) % 5) {
      case 0: text[place] = static_cast<char>(own.bits(2)); break;
      case 1: text[place] = static_cast<char>('0' + own.bits(2) % 10); break;
      case 2: text.erase(place, 1 + own.bits(2) % 8); break;
      case 3:
        text.insert(place, text.substr(own.bits(2) % text.size(), 1 + own.bits(3) % 12));
        break;
      default: text.resize(place);
    }
  }
  return text;
}

TEST(Parsers, TakeOrRefuseEveryMutationOfAGoodInput) {
  constexpr Index kMutations = 1000;
  for (const FuzzTarget& target : fuzz_targets()) {
    for (const std::string& seed : target.seeds) {
      ASSERT_TRUE(target.take(seed)) << target.name << ": " << seed;
      Index taken = 0;
      for (Index i = 0; i < kMutations; ++i) {
        const std::string input = mutated(seed, Key(1).with(i));
        ASSERT_NO_THROW(taken += target.take(input) ? 1 : 0) << target.name << ": " << input;
      }
      EXPECT_GT(taken, 0) << target.name;
      EXPECT_LT(taken, kMutations) << target.name;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
