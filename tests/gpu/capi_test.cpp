#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <barrier>
#include <cmath>
#include <cstring>
#include <mutex>
#include <numeric>
#include <thread>

#include "collectives/capi/lockstep.h"

namespace {

constexpr int kRanks = 3;
constexpr size_t kValues = 9000;
constexpr size_t kBytes = kValues * sizeof(float);

enum class Path { kHost, kStaged, kDevice };

// Threads that stand for ranks, and copy each other's parts.
struct Ranks {
  void meet() {
    turn.unlock();
    all.arrive_and_wait();
    turn.lock();
  }

  Path path;
  std::mutex turn;  // The simulator serves one thread at a time.
  std::barrier<> all{kRanks};
  std::array<const std::byte*, kRanks> sends{};
  std::array<const size_t*, kRanks> sizes{};
};

struct Rank {
  Ranks* ranks;
  int number;
};

void finish(cudaStream_t stream) {
  while (cudaStreamQuery(stream) == cudaErrorNotReady) std::this_thread::yield();
}

int all_to_all(void* context, const void* send, const size_t* send_bytes, void* receive,
               const size_t* receive_bytes, void* handle) {
  const auto [ranks, me] = *static_cast<Rank*>(context);
  auto* stream = static_cast<cudaStream_t>(handle);
  const bool on_device = ranks->path == Path::kDevice;
  if (on_device) finish(stream);
  ranks->sends[me] = static_cast<const std::byte*>(send);
  ranks->sizes[me] = send_bytes;
  ranks->meet();
  auto* to = static_cast<std::byte*>(receive);
  for (int peer = 0; peer < kRanks; to += receive_bytes[peer++]) {
    const size_t* sizes = ranks->sizes[peer];
    const std::byte* from = ranks->sends[peer] + std::accumulate(sizes, sizes + me, size_t{0});
    EXPECT_EQ(sizes[me], receive_bytes[peer]);
    if (sizes[me] == 0) continue;
    if (on_device) cudaMemcpyAsync(to, from, sizes[me], cudaMemcpyDefault, stream);
    if (!on_device) std::memcpy(to, from, sizes[me]);
  }
  if (on_device) finish(stream);
  ranks->meet();
  return 0;
}

// The second tensor starts at an odd place, as one in a bucket of DDP's may.
void reduce_two(lockstep_comm* comm, float* values, lockstep_codec codec, void* stream) {
  const std::array<lockstep_tensor, 2> tensors{
      {{values, 33, LOCKSTEP_FP32, 0}, {values + 33, kValues - 33, codec, 1}}};
  EXPECT_EQ(lockstep_allreduce(comm, tensors.data(), tensors.size(), stream), LOCKSTEP_OK)
      << lockstep_last_error();
}

std::vector<float> sum_on(Rank rank, lockstep_codec codec) {
  const std::scoped_lock lock(rank.ranks->turn);
  std::vector<float> values(kValues);
  for (size_t i = 0; i < kValues; ++i)
    values[i] = std::sin(static_cast<float>(i * (rank.number + 1)));
  const Path path = rank.ranks->path;
  const lockstep_group group{rank.number, kRanks, all_to_all, &rank, path == Path::kDevice ? 1 : 0};
  lockstep_comm* comm = nullptr;
  EXPECT_EQ(lockstep_create(&group, path == Path::kHost ? LOCKSTEP_HOST : 0, &comm), LOCKSTEP_OK)
      << lockstep_last_error();
  if (path == Path::kHost) {
    reduce_two(comm, values.data(), codec, nullptr);
  } else {
    cudaStream_t stream = nullptr;
    void* on_gpu = nullptr;
    cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
    cudaMalloc(&on_gpu, kBytes);
    cudaMemcpyAsync(on_gpu, values.data(), kBytes, cudaMemcpyDefault, stream);
    reduce_two(comm, static_cast<float*>(on_gpu), codec, stream);
    cudaMemcpyAsync(values.data(), on_gpu, kBytes, cudaMemcpyDefault, stream);
    finish(stream);
    cudaFree(on_gpu);
    cudaStreamDestroy(stream);
  }
  lockstep_destroy(comm);
  return values;
}

std::array<std::vector<float>, kRanks> sums(Path path, lockstep_codec codec) {
  Ranks ranks{path};
  std::array<std::vector<float>, kRanks> results;
  std::vector<std::thread> threads(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    threads[rank] = std::thread([&, rank] { results[rank] = sum_on({&ranks, rank}, codec); });
  }
  for (std::thread& thread : threads) thread.join();
  return results;
}

TEST(LibraryOnGpu, GivesTheBitsOfTheCpuByEitherPath) {
  for (const lockstep_codec codec : {LOCKSTEP_FP32, LOCKSTEP_FP16, LOCKSTEP_4BIT, LOCKSTEP_1BIT}) {
    const auto expected = sums(Path::kHost, codec);
    EXPECT_NEAR(expected[0][1], std::sin(1) + std::sin(2) + std::sin(3), 1e-6);
    EXPECT_EQ(expected[0], expected[2]);
    EXPECT_EQ(sums(Path::kStaged, codec), expected);
    EXPECT_EQ(sums(Path::kDevice, codec), expected);
  }
}

}  // namespace
