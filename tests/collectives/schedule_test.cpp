// Runs schedules on symbols. A block of a slot holds a checksum of the shards that were added into
// it, so a shard that is lost or counted twice shows.
#include "collectives/schedule.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <deque>
#include <map>

#include "collectives/executor.h"
#include "ops/random.h"

namespace lockstep::test {
namespace {

using Symbol = std::uint64_t;
using Symbols = std::vector<Symbol>;

Symbol symbol_of(int shard, Index block) { return Key(shard).with(block).bits(0); }

class SymbolicRank {
 public:
  SymbolicRank(Index blocks, bool in_place)
      : input_(blocks), output_(blocks), in_place_(in_place) {}

  void begin(Schedule schedule, int shard) {
    schedule_ = std::move(schedule);
    for (size_t block = 0; block < input_.size(); ++block)
      input_[block] = symbol_of(shard, static_cast<Index>(block));
    slots_.clear();
    for (const Slot& slot : schedule_.slots)
      slots_.emplace_back(ceil_div(slot.range.size(), kBlock), 1);
  }

  std::span<Symbol> at(int slot, Range range) {
    Symbols& all = slot >= 0 ? slots_[slot] : slot == kInputSlot || in_place_ ? input_ : output_;
    const Index first =
        (range.begin - (slot >= 0 ? schedule_.slots[slot].range.begin : 0)) / kBlock;
    const Index count = ceil_div(range.size(), kBlock);
    if (range.begin % kBlock != 0 || first < 0 || first + count > std::ssize(all)) {
      throw std::out_of_range("a range is not whole blocks inside its slot");
    }
    return std::span(all).subspan(first, count);
  }

  void act(const Action& action) {
    Symbols result(ceil_div(action.range.size(), kBlock));
    const auto add = [&](int slot) {
      const std::span<Symbol> term = at(slot, action.range);
      for (size_t i = 0; i < result.size(); ++i) result[i] += term[i];
    };
    if (action.plain != kNoSlot) add(action.plain);
    const bool sum = action.kind == Action::Kind::kSum;
    if (sum) std::ranges::for_each(action.slots, add);
    std::ranges::copy(result, at(sum ? kOutputSlot : action.slots[0], action.range).begin());
  }

  const std::vector<Round>& rounds() const { return schedule_.rounds; }

 private:
  Schedule schedule_;
  Symbols input_;
  Symbols output_;
  bool in_place_;
  std::vector<Symbols> slots_;
};

void play_round(std::vector<SymbolicRank>& ranks, size_t number) {
  std::map<std::pair<int, int>, std::deque<std::pair<Range, Symbols>>> in_flight;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const Round& round = ranks[rank].rounds().at(number);
    for (const Action& action : round.actions) ranks[rank].act(action);
    for (const Transfer& send : round.sends) {
      const std::span<Symbol> sent = ranks[rank].at(send.slot, send.range);
      in_flight[{rank, send.peer}].emplace_back(send.range, Symbols(sent.begin(), sent.end()));
    }
  }
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    for (const Transfer& receive : ranks[rank].rounds()[number].receives) {
      auto& queue = in_flight[{receive.peer, rank}];
      ASSERT_TRUE(!queue.empty() && queue.front().first == receive.range)
          << "a receive has no send";
      std::ranges::copy(queue.front().second, ranks[rank].at(receive.slot, receive.range).begin());
      queue.pop_front();
    }
  }
  for (const auto& [ends, queue] : in_flight) ASSERT_TRUE(queue.empty()) << "a send has no receive";
}

void check_schedules(const Method& method, const Topology& topology, Index length) {
  const int size = topology.ranks();
  SCOPED_TRACE(fmt::format("{} {}, {} shards on {} ranks, length {}",
                           name_in(kAlgorithms, method.algorithm), name_in(kCodecs, method.codec),
                           method.shards(size), size, length));
  Symbols expected(ceil_div(length, kBlock));
  std::vector<SymbolicRank> ranks(size, {std::ssize(expected), method.turns(size) == 1});
  for (int turn = 0; turn < method.turns(size); ++turn) {
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank].begin(make_schedule(method, topology, rank, length, turn), turn * size + rank);
      ASSERT_EQ(ranks[rank].rounds().size(), ranks[0].rounds().size());
    }
    for (size_t round = 0; round < ranks[0].rounds().size(); ++round) {
      ASSERT_NO_FATAL_FAILURE(play_round(ranks, round));
    }
  }
  for (Index block = 0; block < std::ssize(expected); ++block) {
    for (int shard = 0; shard < method.shards(size); ++shard)
      expected[block] += symbol_of(shard, block);
  }
  for (SymbolicRank& rank : ranks) {
    ASSERT_TRUE(std::ranges::equal(rank.at(kOutputSlot, {0, length}), expected));
  }
}

using Schedules = testing::TestWithParam<Algorithm>;

TEST_P(Schedules, AddEveryShardOnceOnUpToFortyRanks) {
  for (int ranks = 1; ranks <= 40; ++ranks) {
    for (const Codec codec : {Codec::kFp32, Codec::kFp16, Codec::kOneBit}) {
      for (const Index length : {Index{0}, Index{700}, 50 * kBlock + 1}) {
        check_schedules({GetParam(), codec}, Topology::one_node(ranks), length);
      }
      check_schedules({GetParam(), codec, 2 * ranks + 1}, Topology::one_node(ranks), 20 * kBlock);
    }
  }
}

TEST_P(Schedules, AddEveryShardOnceOnAThousandRanks) {
  check_schedules({GetParam(), Codec::kFp16}, Topology::one_node(1024), 1030 * kBlock);
  check_schedules({GetParam(), Codec::kOneBit}, Topology::one_node(1000), 100 * kBlock + 9);
}

INSTANTIATE_TEST_SUITE_P(Of, Schedules,
                         testing::Values(Algorithm::kRing, Algorithm::kTree, Algorithm::kButterfly,
                                         Algorithm::kDirect),
                         [](const auto& chosen) {
                           return std::string(name_in(kAlgorithms, chosen.param));
                         });

TEST(HierarchicalSchedule, AddsEveryRankOnceOnAnyNodes) {
  for (const int ranks : {1, 2, 5, 13, 24, 1024}) {
    for (const int nodes : {1, 2, 3, 7, 128}) {
      if (nodes > ranks) continue;
      Topology topology;
      for (int rank = 0; rank < ranks; ++rank) {
        topology.node_of.push_back(rank < nodes ? rank
                                                : static_cast<int>(Key(1).bits(rank) % nodes));
      }
      for (const Codec codec : {Codec::kFp32, Codec::kFp16, Codec::kOneBit}) {
        check_schedules({Algorithm::kHierarchical, codec}, topology, 30 * kBlock + 1);
      }
    }
  }
}

TEST(Scaling, BytesAndScratchOfARankStayBounded) {
  for (const int ranks : {3, 8, 64, 256, 1024}) {
    Topology topology;
    for (int rank = 0; rank < ranks; ++rank) topology.node_of.push_back(rank / 8);
    for (const Algorithm algorithm :
         {Algorithm::kRing, Algorithm::kTree, Algorithm::kDirect, Algorithm::kHierarchical}) {
      for (const Codec codec : {Codec::kFp32, Codec::kFp16, Codec::kOneBit}) {
        const Method method{algorithm, codec};
        const Index length = Pipeline().segment_for(method, ranks);
        const bool sends_fp32 = algorithm == Algorithm::kHierarchical;
        const Index once = encoded_bytes(sends_fp32 ? Codec::kFp32 : codec, length);
        for (int rank = 0; rank < ranks; rank += 1 + ranks / 50) {
          const Schedule schedule = make_schedule(method, topology, rank, length);
          ASSERT_LE(schedule.bytes_sent(), 3 * once) << name_in(kAlgorithms, algorithm) << ranks;
          ASSERT_LE(schedule.scratch_bytes, Index{32} << 20)
              << name_in(kAlgorithms, algorithm) << ranks;
        }
      }
    }
  }
}

TEST(TreeSchedule, HasLogarithmicDepthAndLoadsNoRankMoreThanTwice) {
  constexpr Index kLength = 64 * kBlock;
  for (int rank = 0; rank < 1024; ++rank) {
    const Schedule schedule =
        make_schedule({Algorithm::kTree}, Topology::one_node(1024), rank, kLength);
    ASSERT_LE(schedule.rounds.size(), 2 * 10 + 1);
    ASSERT_LE(schedule.bytes_sent(), 2 * 4 * kLength);
  }
}

}  // namespace
}  // namespace lockstep::test
