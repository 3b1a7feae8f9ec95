#include <gmock/gmock.h>

#include <set>

#include "src/data/images.h"
#include "src/infer/int8/calibration.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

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
