// Run on four ranks. It uses the collectives as another program would, which owns MPI itself.
#include <gtest/gtest.h>

#include "collectives/communicator.h"
#include "collectives/transports/mpi.h"

namespace lockstep::test {
namespace {

TEST(OverMpi, SubgroupsSumInSharedMemoryByMessagesAndNatively) {
  const ProcessGroup group = mpi::make_group(MPI_COMM_WORLD, {60});
  ASSERT_EQ(group.size(), 4);
  const std::unique_ptr<Device> device = make_cpu_device(1);
  const std::unique_ptr<Stream> stream = device->make_stream();
  for (const auto& [backend, algorithm, transport] :
       {std::tuple(Backend::kAuto, Algorithm::kDirect, "shared memory"),
        std::tuple(Backend::kNetwork, Algorithm::kRing, "MPI"),
        std::tuple(Backend::kAuto, Algorithm::kNative, "MPI")}) {
    Communicator half = Communicator(group, *device, backend, algorithm == Algorithm::kNative)
                            .split(group.rank() % 2);
    EXPECT_EQ(half.transport(), transport);
    std::vector<float> values(70001, static_cast<float>(1 << group.rank()));
    half.allreduce({{algorithm}, values, values}, *stream).wait();
    EXPECT_EQ(values, std::vector<float>(70001, group.rank() % 2 == 0 ? 1 + 4 : 2 + 8));
    if (algorithm == Algorithm::kNative) continue;
    std::ranges::fill(values, static_cast<float>(group.rank()));
    half.broadcast(Floats(values), 1, *stream).wait();
    EXPECT_EQ(values, std::vector<float>(70001, static_cast<float>(2 + group.rank() % 2)));
  }
}

}  // namespace
}  // namespace lockstep::test

int main(int count, char** words) {
  MPI_Init(&count, &words);
  testing::InitGoogleTest(&count, words);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
