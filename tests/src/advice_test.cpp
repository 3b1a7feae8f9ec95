#include "src/diagnose/bench/advice.h"

#include <gmock/gmock.h>

namespace lockstep::test {
namespace {

bench::Advice advice_for(double fp16_seconds, double one_bit_seconds) {
  return bench::advise({{100, "MPI_Allreduce", Algorithm::kNative, Codec::kFp32, 0.1},
                        {100, "auto", Algorithm::kAuto, Codec::kFp32, 1},
                        {100, "ring", Algorithm::kRing, Codec::kFp32, 0.95},
                        {100, "tree", Algorithm::kTree, Codec::kFp16, fp16_seconds},
                        {100, "auto", Algorithm::kAuto, Codec::kOneBit, one_bit_seconds},
                        {10, "auto", Algorithm::kAuto, Codec::kOneBit, 1e-6}});
}

TEST(Advice, TakesACoarserCodecOnlyWhereItPays) {
  EXPECT_EQ(advice_for(0.9, 2).flags, "--codec fp32 --allreduce auto");
  EXPECT_THAT(advice_for(0.9, 2).reason, testing::HasSubstr("Compression does not pay"));
  EXPECT_EQ(advice_for(0.5, 0.45).flags, "--codec fp16 --allreduce tree");
  EXPECT_EQ(advice_for(0.5, 0.1).flags, "--codec 1bit --allreduce auto");
}

}  // namespace
}  // namespace lockstep::test
