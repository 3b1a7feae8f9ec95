#include "collectives/communicator.h"

#include <gmock/gmock.h>

#include <latch>

#include "tests/support/numbers.h"
#include "tests/support/thread_ranks.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct CpuRank {
  explicit CpuRank(const ProcessGroup& group) : communicator(group, *device) {}

  std::unique_ptr<Device> device = make_cpu_device(1);
  std::unique_ptr<Stream> stream = device->make_stream();
  Communicator communicator;
};

// Sums of these are exact in any order.
Vector vector_of(int rank, Index length) { return exact_values(length, rank + 1); }

Vector sum_over(const std::vector<int>& ranks, Index length) {
  Vector sum(length);
  for (const int rank : ranks)
    std::ranges::transform(sum, vector_of(rank, length), sum.begin(), std::plus<>());
  return sum;
}

TEST(ProcessGroups, GatherBroadcastAndSendFromEveryRank) {
  for (const int ranks : {1, 2, 3, 6}) {
    on_threads(std::string(ranks, 'a'), [&](const ProcessGroup& group) {
      const std::vector<std::string> texts = group.all_gather(std::string(group.rank(), 'x'));
      for (int root = 0; root < ranks; ++root) {
        EXPECT_EQ(texts[root], std::string(root, 'x'));
        std::string text = std::to_string(group.rank());
        const std::string received = group.send(text, root, 0);
        EXPECT_EQ(received, group.is_leader() ? std::to_string(root) : text);
        group.broadcast(text, root);
        EXPECT_EQ(text, std::to_string(root));
      }
    });
  }
}

TEST(ProcessGroups, NumberTheNodesOfASubgroupAnew) {
  on_threads("abcbc", [](const ProcessGroup& group) {
    EXPECT_THAT(group.topology().node_of, ElementsAre(0, 1, 2, 1, 2));
    const ProcessGroup part = group.split(group.rank() == 0 ? 7 : 3);
    EXPECT_EQ(part.size(), group.is_leader() ? 1 : 4);
    if (group.is_leader()) return;
    EXPECT_THAT(part.all_gather(group.rank()), ElementsAre(1, 2, 3, 4));
    EXPECT_THAT(part.topology().node_of, ElementsAre(0, 1, 0, 1));
  });
}

TEST(Communicators, AllGatherAndBroadcast) {
  for (const std::string nodes : {"a", "ab", "aaa", "aab", "abcde"}) {
    on_threads(nodes, [](const ProcessGroup& group) {
      CpuRank me(group);
      for (const Index length : {0, 7, 5000, 300001}) {
        const Vector sum = sum_over(group.members(), length);
        const Chunking chunking{20 * kBlock, kBlock};
        Vector halves(length, -1);  // As twice as many values of 16 bits.
        for_each_piece(length, chunking.segment, [&](Range segment) {
          const Range mine = chunking.chunk(segment, group.rank(), group.size());
          std::ranges::copy(slice(ConstFloats(sum), mine), halves.begin() + mine.begin);
        });
        const Tensor narrow(Tensor(Floats(halves)).data, DType::kFp16, 1, 2 * length);
        me.communicator.all_gather(narrow, {2 * chunking.segment, 2 * chunking.unit}, *me.stream)
            .wait();
        EXPECT_EQ(halves, sum);

        Vector values = vector_of(group.rank(), length);
        me.communicator.broadcast(Floats(values), group.size() / 2, *me.stream).wait();
        EXPECT_EQ(values, vector_of(group.size() / 2, length));
      }
    });
  }
}

TEST(Communicators, AReduceScatterHasTheBitsOfAnAllreduce) {
  for (const std::string nodes : {"aa", "aaa", "abab", "aabbcc"}) {
    on_threads(nodes, [&](const ProcessGroup& group) {
      CpuRank me(group);
      const Topology& topology = group.topology();
      constexpr Index kLength = 300001;
      for (const Codec codec : {Codec::kFp32, Codec::kFp16, Codec::kOneBit}) {
        const Method method{topology.nodes() == 1 ? Algorithm::kDirect : Algorithm::kHierarchical,
                            codec};
        Vector all = vector_of(group.rank(), kLength);
        Vector scattered = all;
        me.communicator.allreduce({method, all, all, Key(1)}, *me.stream);
        me.communicator.reduce_scatter({method, scattered, scattered, Key(1)}, *me.stream).wait();
        const Chunking chunking = Communicator::chunking_for(method, group.size(), *me.device);
        for_each_piece(kLength, chunking.segment, [&](Range segment) {
          const Range mine = chunking.chunk(segment, topology.local_rank(group.rank()),
                                            group.size() / topology.nodes());
          EXPECT_TRUE(std::ranges::equal(slice(Floats(all), mine), slice(Floats(scattered), mine)))
              << nodes;
        });
      }
    });
  }
}

TEST(Communicators, AHandleDoesNotWaitForALaterCall) {
  for (const std::string nodes : {"aa", "ab"}) {
    on_threads(nodes, [](const ProcessGroup& group) {
      CpuRank me(group);
      Vector first = vector_of(group.rank(), 9000);
      Vector second = first;
      const auto start = [&](Vector& values) {
        return me.communicator.allreduce({{}, values, values}, *me.stream);
      };
      auto early = start(first);
      std::optional<Communicator::Handle> late;
      if (group.is_leader()) late = start(second);
      while (!early.test()) std::this_thread::yield();
      EXPECT_EQ(first, sum_over({0, 1}, 9000));
      group.barrier();
      if (!late) late = start(second);
      late->wait();
      EXPECT_EQ(second, first);
    });
  }
}

TEST(Communicators, SubgroupsAndTheirParentWorkAtOnce) {
  on_threads("aabbb", [](const ProcessGroup& group) {
    CpuRank me(group);
    Communicator half = me.communicator.split(group.rank() % 2);
    // Only one half uses up more tags, and the next communicator of all must still agree on its
    // own.
    if (group.rank() % 2 == 0) half = half.split(0);
    Communicator all = me.communicator.split(0);
    Vector of_half = vector_of(group.rank(), 9000);
    Vector of_all = of_half;
    auto first = half.allreduce({{Algorithm::kRing}, of_half, of_half}, *me.stream);
    auto second = all.allreduce({{Algorithm::kAuto}, of_all, of_all}, *me.stream);
    second.wait();
    first.wait();
    EXPECT_EQ(of_all, sum_over({0, 1, 2, 3, 4}, 9000));
    EXPECT_EQ(of_half,
              sum_over(group.rank() % 2 == 0 ? std::vector{0, 2, 4} : std::vector{1, 3}, 9000));
  });
}

TEST(Communicators, AHandleIsNotDoneBeforeThePeerHasCalled) {
  on_threads("ab", [](const ProcessGroup& group) {
    CpuRank me(group);
    Vector values = vector_of(group.rank(), 100);
    if (!group.is_leader()) group.barrier();
    auto handle = me.communicator.allreduce({{}, values, values}, *me.stream);
    if (group.is_leader()) {
      EXPECT_FALSE(handle.test());
      group.barrier();
    }
    while (!handle.test()) std::this_thread::yield();
    EXPECT_EQ(values, sum_over({0, 1}, 100));
    handle.wait();
  });
}

TEST(Communicators, ThrowAndNameTheRankThatStaysAway) {
  std::latch all_gave_up(3);
  on_threads("aaa", [&](ProcessGroup group) {
    Vector values(5000);
    std::array<char, 3> gathered{};
    group.barrier();
    group.set_timeout(2);
    CpuRank me(group);
    group.set_timeout(0.2);
    if (group.rank() != 1) {
      const auto all_gather = [&] {
        group.all_gather_bytes(std::as_bytes(std::span(values)).first(1),
                               std::as_writable_bytes(std::span(gathered)));
      };
      EXPECT_THAT(message_of(all_gather, ExitStatus::kFailed), testing::EndsWith("for rank 1."));
      const auto sum = [&] { me.communicator.allreduce({{}, values, values}, *me.stream).wait(); };
      EXPECT_THAT(message_of(sum, ExitStatus::kFailed),
                  testing::ContainsRegex("an allreduce with rank.* 1"));
    }
    all_gave_up.arrive_and_wait();
  });
}

TEST(Communicators, RefuseWhatAnAlgorithmCannotDo) {
  CpuRank me{ProcessGroup()};
  Vector values(10);
  const auto refusal = [&](const Method& method) {
    return message_of(
        [&] {
          me.communicator.allreduce({method, values, values}, *me.stream);
        },
        ExitStatus::kFailed);
  };
  EXPECT_THAT(refusal({Algorithm::kHierarchical, Codec::kVote}), HasSubstr("votes cannot"));
  EXPECT_THAT(refusal({Algorithm::kNative}), HasSubstr("needs a native communicator"));
}

}  // namespace
}  // namespace lockstep::test
