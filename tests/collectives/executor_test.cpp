#include "collectives/executor.h"

#include <gmock/gmock.h>

#include <mutex>
#include <thread>

#include "collectives/shared_allreduce.h"
#include "tests/support/fabric.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr std::array kOwnAlgorithms{Algorithm::kRing, Algorithm::kTree, Algorithm::kButterfly,
                                    Algorithm::kDirect};
constexpr Pipeline kShortSegments{16 * kBlock, 3};

std::vector<Vector> random_shards(int count, Index length) {
  std::vector<Vector> shards;
  shards.reserve(count);
  for (int shard = 0; shard < count; ++shard) shards.push_back(normal_values(length, shard + 1));
  return shards;
}

Exact sum_of(const std::vector<Vector>& shards) {
  Exact sum(shards[0].size());
  for (const Vector& shard : shards) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += shard[i];
  }
  return sum;
}

// Per encoding. A value is encoded at most once for each rank, and once more as a sum.
double noise_allowed(Codec codec) {
  switch (codec) {
    case Codec::kFp32: return 1e-14;
    case Codec::kFp16: return 1e-7;
    case Codec::kBf16: return 6e-6;
    case Codec::kFourBit: return 0.011;
    case Codec::kTwoBit: return 0.14;
    case Codec::kOneBit: return 0.6;
    default: return 0;
  }
}

struct Outcome {
  Vector sum;
  Index most_bytes = 0;
};

// Checks on the way that all ranks end with equal bits and send what they announced.
Outcome allreduce(const Backend& backend, const Method& method, const Topology& topology,
                  const std::vector<Vector>& shards, Pipeline pipeline = kShortSegments) {
  Bench bench(backend, 1);
  Fabric fabric(bench);
  const int ranks = topology.ranks();
  const Index length = std::ssize(shards[0]);
  std::deque<Executor> executors;
  std::vector<Floats> inputs;
  std::vector<Floats> outputs;
  for (int rank = 0; rank < ranks; ++rank) {
    executors.emplace_back(RankInfo{topology, rank, {1}}, bench.device(), bench.stream(),
                           fabric.transport(rank), pipeline);
    inputs.push_back(bench.blank(length));
    outputs.push_back(method.turns(ranks) == 1 ? inputs.back() : bench.blank(length));
  }
  for (int turn = 0; turn < method.turns(ranks); ++turn) {
    for (int rank = 0; rank < ranks; ++rank) {
      const size_t shard = turn * ranks + rank;
      if (shard < shards.size()) bench.write(shards[shard], inputs[rank]);
      executors[rank].start({method, inputs[rank], outputs[rank], Key(7), 0, turn});
    }
    for (int quiet = 0; quiet < (fabric.idle() ? 2 : 1000); ++quiet) {
      for (Executor& executor : executors) quiet = executor.progress() ? 0 : quiet;
    }
    for (Executor& executor : executors) executor.finish();
  }
  Outcome outcome{bench.download(outputs[0])};
  for (int rank = 0; rank < ranks; ++rank) {
    EXPECT_TRUE(same_bits(bench.download(outputs[rank]), outcome.sum)) << "rank " << rank;
    EXPECT_EQ(executors[rank].bytes_sent(), executors[rank].bytes_to_send(method, length));
    outcome.most_bytes = std::max(outcome.most_bytes, executors[rank].bytes_sent());
  }
  return outcome;
}

// A tie gives nothing where two ranks swap their votes, and else a coin.
void check_votes(const Vector& outcome, const std::vector<Vector>& shards) {
  double lean_of_ties = 0;
  for (size_t i = 0; i < outcome.size(); ++i) {
    int margin = 0;
    for (const Vector& shard : shards) margin += shard[i] < 0 ? -1 : 1;
    if (std::ranges::any_of(shards, [&](const Vector& shard) { return shard[i] == 0; })) continue;
    ASSERT_TRUE(margin == 0 || outcome[i] * static_cast<float>(margin) > 0) << i;
    if (margin == 0) lean_of_ties += outcome[i];
  }
  EXPECT_LE(std::abs(lean_of_ties), 4 * std::sqrt(outcome.size()));
}

void check_sum(const Backend& backend, const Method& method, const Topology& topology,
               const std::vector<Vector>& shards, Pipeline pipeline = kShortSegments) {
  SCOPED_TRACE(fmt::format("{} {} on {} ranks, length {}", name_in(kAlgorithms, method.algorithm),
                           name_in(kCodecs, method.codec), topology.ranks(), shards[0].size()));
  const Vector sum = allreduce(backend, method, topology, shards, pipeline).sum;
  if (method.codec == Codec::kVote) return check_votes(sum, shards);
  const Exact expected = sum_of(shards);
  // A few values say little about a mean square, and may cancel.
  const double slack = sum.size() < 100 ? 100 : 1;
  const double each = noise_allowed(method.codec);
  const double encodings = codec_noise(method.codec) > 0 ? 2.8 : topology.ranks() + 1;
  EXPECT_LE(noise_in(sum, expected), slack * each * encodings);
  if (sum.size() < 1000) return;
  double projection = 0;
  for (size_t i = 0; i < sum.size(); ++i) projection += sum[i] * expected[i];
  EXPECT_NEAR(projection / power_of(expected), 1, 5 * std::sqrt(3 * each / sum.size()) + 1e-4);
}

using Allreduces = testing::TestWithParam<Backend>;

TEST_P(Allreduces, AgreeWithADoubleSumOnOneToEightRanks) {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    if (GetParam().gpu && ranks > 4) break;  // The schedules are the same, and the simulator slow.
    for (const Index length : {0, 1, 511, 513, 20011}) {
      const std::vector<Vector> shards = random_shards(ranks, length);
      for (const Algorithm algorithm : kOwnAlgorithms) {
        for (const auto& [name, codec] : kCodecs) {
          check_sum(GetParam(), {algorithm, codec}, Topology::one_node(ranks), shards);
        }
      }
    }
  }
}

TEST_P(Allreduces, HierarchicalAgreesWithADoubleSumOnUnequalNodes) {
  for (const std::vector<int>& nodes : std::vector<std::vector<int>>{
           {0}, {0, 0, 0}, {0, 1, 0, 1}, {0, 1, 1, 1}, {0, 0, 0, 1, 1, 2, 2, 2}}) {
    for (const Index length : {0, 513, 20011}) {
      for (const auto& [name, codec] : kCodecs) {
        if (codec == Codec::kVote) continue;
        check_sum(GetParam(), {Algorithm::kHierarchical, codec}, {nodes},
                  random_shards(static_cast<int>(nodes.size()), length));
      }
    }
  }
}

TEST_P(Allreduces, Fp16SumsLargeAndTinyBlocks) {
  Vector values(2 * kBlock, 60000);
  std::fill(values.begin() + kBlock, values.end(), 1e-8F);
  const std::vector<Vector> shards(5, values);
  for (const Algorithm algorithm : kOwnAlgorithms) {
    const Vector sum =
        allreduce(GetParam(), {algorithm, Codec::kFp16}, Topology::one_node(5), shards).sum;
    EXPECT_TRUE(close(sum, sum_of(shards), 2e-3, 0));
  }
}

TEST_P(Allreduces, FixedShardsGiveTheSameBitsOnAnyRanksAlgorithmAndPipeline) {
  for (const int count : {2, 5, 11}) {
    if (GetParam().gpu && count > 5) break;
    const std::vector<Vector> shards = random_shards(count, 9001);
    for (const auto& [name, codec] : kCodecs) {
      const Vector alone = allreduce(GetParam(), {Algorithm::kDirect, codec, count},
                                     Topology::one_node(1), shards, {})
                               .sum;
      for (const Algorithm algorithm : kOwnAlgorithms) {
        for (const int ranks : {2, std::min(3, count), count}) {
          const Outcome outcome =
              allreduce(GetParam(), {algorithm, codec, count}, Topology::one_node(ranks), shards);
          EXPECT_TRUE(same_bits(outcome.sum, alone)) << name << " on " << ranks << " of " << count;
        }
      }
    }
  }
}

LOCKSTEP_TEST_ON(every_device(), Allreduces);

TEST(LongAllreduces, AgreeWithADoubleSum) {
  for (const int ranks : {2, 3}) {
    const std::vector<Vector> shards = random_shards(ranks, 2'500'003);
    for (const Algorithm algorithm : kOwnAlgorithms) {
      for (const auto& [name, codec] : kCodecs) {
        check_sum({}, {algorithm, codec}, Topology::one_node(ranks), shards, {});
      }
    }
  }
}

TEST(Executor, SendsWhatARingMustAndAThirtiethOfThatWithOneBit) {
  constexpr Index kLength = 64 * kBlock;
  const std::vector<Vector> shards = random_shards(4, kLength);
  const auto bytes = [&](Codec codec) {
    return allreduce({}, {Algorithm::kRing, codec}, Topology::one_node(4), shards).most_bytes;
  };
  EXPECT_EQ(bytes(Codec::kFp32), 4 * kLength * 2 * 3 / 4);
  EXPECT_LT(bytes(Codec::kOneBit) * 30, bytes(Codec::kFp32));
}

TEST(Votes, AnEmptyShardAbstains) {
  const std::vector<Vector> shards{Vector(1000), Vector(1000, -3), Vector(1000), Vector(1000)};
  EXPECT_EQ(allreduce({}, {Algorithm::kRing, Codec::kVote}, Topology::one_node(4), shards).sum,
            Vector(1000, -1));
}

// Each rank is a thread here.
Vector sum_in_shared_memory(const Method& method, const std::vector<Vector>& shards,
                            bool registers) {
  const int ranks = static_cast<int>(shards.size());
  const Index length = std::ssize(shards[0]);
  const std::unique_ptr<Device> host = make_cpu_device(1);
  std::array<Buffer<std::byte>, 2> windows;
  std::array<std::once_flag, 2> made;
  std::vector<Vector> sums = shards;
  const auto work = [&](int rank) {
    const std::unique_ptr<Device> device = make_cpu_device(1);
    const std::unique_ptr<Stream> stream = device->make_stream();
    const RankInfo self{Topology::one_node(ranks), rank, {60}};
    const auto window = [&, number = 0](Index bytes) mutable {
      const Index stride = round_up(bytes, 4096);
      std::call_once(made[number], [&] {
        windows[number] = Buffer<std::byte>(*host, std::max(ranks * stride, Index{2} << 20));
        stream->zero(windows[number].span());
      });
      std::vector<Bytes> parts(ranks);
      for (int i = 0; i < ranks; ++i) parts[i] = windows[number].span().subspan(i * stride, bytes);
      ++number;
      return parts;
    };
    const auto shared = make_shared_allreduce(
        self, *stream, window, std::make_unique<Executor>(self, *device, *stream, nullptr));
    const Floats values = registers ? shared->register_buffer(length) : Floats(sums[rank]);
    for (int repeat = 0; repeat < 2; ++repeat) {
      std::ranges::copy(shards[rank], values.begin());
      shared->start({method, values, values, Key(7)});
      shared->finish();
    }
    sums[rank] = Vector(values.begin(), values.end());
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(work, rank);
  }
  for (const Vector& sum : sums) EXPECT_TRUE(same_bits(sum, sums[0]));
  return sums[0];
}

TEST(SharedMemory, GivesTheBitsOfDirect) {
  for (const int ranks : {2, 3, 10}) {
    for (const Index length : {1, 1025, 400001}) {
      const std::vector<Vector> shards = random_shards(ranks, length);
      for (const auto& [name, codec] : kCodecs) {
        const Method method{Algorithm::kDirect, codec};
        const Vector expected = allreduce({}, method, Topology::one_node(ranks), shards, {}).sum;
        for (const bool registers : {false, true}) {
          EXPECT_TRUE(same_bits(sum_in_shared_memory(method, shards, registers), expected))
              << name << " on " << ranks << ", length " << length;
        }
      }
    }
  }
}

TEST(Executor, NamesThePeerThatNeverAnswers) {
  Bench bench({});
  Fabric fabric(bench);
  Executor executor({Topology::one_node(2), 0, {0.05}}, bench.device(), bench.stream(),
                    fabric.transport(0));
  const Floats values = bench.upload(Vector(10));
  executor.start({{}, values, values});
  EXPECT_THAT(message_of([&] { executor.finish(); }, ExitStatus::kFailed),
              testing::HasSubstr("rank 1"));
}

}  // namespace
}  // namespace lockstep::test
