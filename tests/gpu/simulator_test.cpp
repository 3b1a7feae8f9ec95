#include <cublas_v2.h>
#include <gmock/gmock.h>

#include "ops/gpu.h"
#include "tests/gpu/planted_bugs.h"
#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

class SimulatedGpu : public testing::Test, public Bench {
 protected:
  SimulatedGpu() : Bench({.gpu = true}, 1) { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  Vector reversed(Bug bug, const float* from) {
    reverse_256(bug, native_handle(stream()), from, out.data());
    return download(out);
  }

  const Vector values = normal_values(256, 1);
  const Floats in = upload(values);
  const Floats out = blank(256);
};

TEST_F(SimulatedGpu, RunsASoundKernelInEveryOrderOfThreads) {
  for (int launch = 0; launch < 3; ++launch) {
    EXPECT_EQ(reversed(Bug::kNone, in.data()), Vector(values.rbegin(), values.rend()));
  }
}

TEST_F(SimulatedGpu, CatchesBugsInKernels) {
  EXPECT_DEATH(reversed(Bug::kPastTheEnd, in.data()), "an access is out of bounds");
  EXPECT_DEATH(reversed(Bug::kPastSharedEnd, in.data()), "an index is out of bounds");
  EXPECT_DEATH(reversed(Bug::kMisaligned, in.data()), "misaligned");
  EXPECT_DEATH(reversed(Bug::kUnwrittenShared, in.data()), "never written");
  EXPECT_DEATH(reversed(Bug::kNoBarrier, in.data()), "never written|a barrier is missing");
  EXPECT_DEATH(reversed(Bug::kEarlyExit, in.data()), "not every thread came to a barrier");
  EXPECT_DEATH(reversed(Bug::kDivergentShuffle, in.data()), "not every lane");
  EXPECT_DEATH(reversed(Bug::kSameTarget, in.data()), "threads race");
  EXPECT_DEATH(reversed(Bug::kBlocksOverlap, in.data()), "threads race");
  EXPECT_THAT(message_of([&] { reversed(Bug::kHugeGrid, in.data()); }, ExitStatus::kFailed),
              testing::HasSubstr("invalid configuration"));
}

TEST_F(SimulatedGpu, KeepsHostAndDeviceMemoryApart) {
  EXPECT_DEATH(reversed(Bug::kNone, values.data()), "a kernel used a host pointer");
  EXPECT_DEATH(fmt::print("{}", in[0]), "host code touched device memory");
  EXPECT_DEATH(reversed(Bug::kNone, blank(256).data()), "never written");
  EXPECT_TRUE(std::isnan(download(blank(1))[0]));
  const float* freed = Buffer<float>(device(), 256).span().data();
  EXPECT_DEATH(reversed(Bug::kNone, freed), "freed");
}

TEST_F(SimulatedGpu, PutsWorkOffUntilTheHostWaits) {
  const HostBuffer<float> pinned(device(), 256);
  stream().copy(in, pinned.span());
  EXPECT_TRUE(std::isnan(pinned.span()[0]));
  stream().synchronize();
  EXPECT_EQ(pinned.span()[0], values[0]);
}

TEST_F(SimulatedGpu, CatchesAMissingEvent) {
  const std::unique_ptr<Stream> other = device().make_stream();
  const std::unique_ptr<Event> event = device().make_event();
  const auto zero_then_read = [&](bool waits) {
    other->zero(in);
    other->record(*event);
    if (waits) stream().wait(*event);
    Vector seen = download(in);
    other->synchronize();
    return seen;
  };
  EXPECT_DEATH(zero_then_read(false), "streams race");
  EXPECT_EQ(zero_then_read(true), Vector(256));
}

TEST_F(SimulatedGpu, EnforcesTheRulesOfCublas) {
  cublasHandle_t handle = nullptr;
  cublasCreate(&handle);
  const auto product = [&](int leading) {
    const float one = 1;
    const float zero = 0;
    const cublasStatus_t status =
        cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 16, 8, 16, &one, in.data(), CUDA_R_32F,
                     leading, in.data(), CUDA_R_32F, 16, &zero, out.data(), CUDA_R_32F, 16,
                     CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    stream().synchronize();
    return status;
  };
  cublasSetWorkspace(handle, blank(64).data(), 256);
  cublasSetStream(handle, static_cast<cudaStream_t>(native_handle(stream())));
  EXPECT_DEATH(product(16), "without a workspace");
  cublasSetWorkspace(handle, blank(64).data(), 256);
  EXPECT_EQ(product(16), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(product(15), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_DEATH(product(17), "out of bounds");
  cublasDestroy(handle);
}

TEST_F(SimulatedGpu, RunningOutOfMemorySaysHowMuchAndWhatToChange) {
  EXPECT_THAT(message_of([&] { blank(Index{1} << 30); }, ExitStatus::kFailed),
              testing::ContainsRegex("out of GPU memory: 4 GiB .* is free.*--micro-batch"));
}

}  // namespace
}  // namespace lockstep::test
