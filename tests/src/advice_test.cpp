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

TEST(Advice, TakesARoundLongEnoughToHideTheAverage) {
  const auto flags_for = [](double step_seconds, int workers = 16, double round_trip = 0) {
    return bench::advise_local_steps({{100, "auto", Algorithm::kAuto, Codec::kFp16, 0.3},
                                      {100, "auto", Algorithm::kAuto, Codec::kTwoBit, 0.1}},
                                     step_seconds, workers, round_trip)
        .flags;
  };
  EXPECT_EQ(flags_for(2), "--sync-every 1");
  EXPECT_EQ(flags_for(0.025), "--sync-every 20 --optimizer muon --codec 2bit");
  EXPECT_EQ(flags_for(0.009), "--sync-every 50 --optimizer muon --codec 2bit");
  EXPECT_EQ(flags_for(0.009, 2), "--sync-every 20 --optimizer muon --codec sparse");
  EXPECT_EQ(flags_for(0.009, 2, 0.09), "--sync-every 50 --optimizer muon --codec 2bit");
}

}  // namespace
}  // namespace lockstep::test
