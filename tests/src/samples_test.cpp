#include <gmock/gmock.h>

#include <set>

#include "src/data/images.h"
#include "src/data/subset.h"
#include "src/infer/int8/calibration.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

TEST(Subset, SplitsAndShufflesBlocksWithinTheWindowsThatItAnnounces) {
  const auto [held, rest] = Subset(1003, 10, 4).split(Key(1), 170);
  ASSERT_EQ(held.size(), 170);
  std::set<Index> seen;
  for (const Subset& part : {held, rest}) {
    Index in_step = 0;
    for (Index place = 0; place < part.size(); ++place) {
      const Index sample = part.in_file(part.shuffled(Key(2), place));
      EXPECT_TRUE(seen.insert(sample).second);
      const Index window = part.window_at(Key(2), place);
      const std::vector<Range> ranges = part.file_ranges(Key(2), {window, window + 1});
      EXPECT_LE(ranges.size(), 4);
      EXPECT_TRUE(std::ranges::any_of(ranges, [&](Range range) { return range.contains(sample); }));
      in_step += part.shuffled(Key(2), place) == part.shuffled(Key(3), place) ? 1 : 0;
    }
    EXPECT_LT(in_step, part.size() / 10);
  }
  EXPECT_EQ(seen.size(), 1003);
  EXPECT_EQ(*seen.rbegin(), 1002);
}

TEST(Images, AreShiftedAndMirroredInEveryWayAndNoOther) {
  const Vector image{1, -1, 2, -2};  // Two pixels of two channels.
  std::set<Vector> found;
  for (Index i = 0; i < 300; ++i) {
    Vector out(4);
    crop_image<float>(image, {1, 2, 2}, {1, true}, Key(5).with(i), out, {1, 2, 2});
    found.insert(out);
  }
  EXPECT_EQ(found, (std::set<Vector>{{0, 0, 0, 0},
                                     {1, -1, 2, -2},
                                     {2, -2, 1, -1},
                                     {0, 0, 1, -1},
                                     {1, -1, 0, 0},
                                     {2, -2, 0, 0},
                                     {0, 0, 2, -2}}));
}

TEST(Calibration, ByEntropyCutsOffAnOutlierAndKeepsTheBulk) {
  Vector values = normal_values(200000, 1);
  values[0] = 60;
  Calibration calibration;
  calibration.widen(values);
  calibration.count(values);
  EXPECT_EQ(calibration.whole_range().high, 60);
  EXPECT_THAT(calibration.range_by_entropy().high, testing::AllOf(testing::Gt(3), testing::Lt(9)));
}

}  // namespace
}  // namespace lockstep::test
