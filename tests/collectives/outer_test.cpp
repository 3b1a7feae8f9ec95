#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <cmath>
#include <filesystem>
#include <numeric>
#include <random>
#include <thread>

#include "collectives/outer/loop.h"
#include "collectives/outer/sparse.h"
#include "collectives/outer/store_exchange.h"
#include "tests/support/thread_ranks.h"

namespace lockstep::outer {
namespace {

std::vector<float> drawn(Key key, Index count) {
  std::vector<float> values(count);
  for (Index i = 0; i < count; ++i)
    values[i] = (key.uniform(2 * i) - 0.5F) * std::pow(key.uniform(2 * i + 1), 3.0F);
  return values;
}

TEST(Sparse, KeepsExactlyTheLargestValuesWithTheirSigns) {
  for (Index trial = 0; trial < 300; ++trial) {
    const Key key = Key(7).with(trial);
    const auto count = static_cast<Index>(1 + key.bits(0) % kSparseChunk);
    const auto kept = static_cast<Index>(1 + key.bits(1) % count / (1 + key.bits(2) % 40));
    std::vector<float> values = drawn(key.with(0), count);
    std::fill_n(values.begin(), trial % 3 * count / 2, 0.0F);
    std::vector<std::byte> wire(sparse_bytes(count, kept));
    std::vector<float> decoded(count, 1);
    encode_sparse(values, kept, wire);
    ASSERT_TRUE(decode_sparse(wire, kept, decoded));

    std::vector<Index> order(count);
    std::iota(order.rbegin(), order.rend(), 0);
    std::stable_sort(order.begin(), order.end(), [&](Index one, Index other) {
      return std::abs(values[one]) > std::abs(values[other]);
    });
    double error = 0;
    double power = 0;
    for (Index place = 0; place < count; ++place) {
      const float value = place < kept ? values[order[place]] : 0;
      const float result = decoded[order[place]];
      ASSERT_EQ(result > 0, value > 0) << trial;
      ASSERT_EQ(result < 0, value < 0) << trial;
      error += (result - value) * (result - value);
      power += value * value;
    }
    EXPECT_LE(error, 0.35 * power) << trial;
  }
}

TEST(Sparse, CodesIndicesWithinABitOfTheirEntropy) {
  for (const Index kept : {16, 64, 100, 256, 512}) {
    const auto k = static_cast<double>(kept);
    const double least = (std::lgamma(4097) - std::lgamma(k + 1) - std::lgamma(4097 - k)) / M_LN2;
    EXPECT_LT(static_cast<double>(8 * sparse_bytes(kSparseChunk, kept) - 64 - 2 * kept), least + k);
  }
}

std::vector<TensorInfo> some_tensors() {
  return {{"table", {50, 100}, Role::kTable},
          {"embedding", {90, 77}, Role::kEmbedding},
          {"matrix", {301, 300}},
          {"nothing", {0, 3}},
          {"bias", {301}},
          {"mean", {33}, Role::kStatistics}};
}

constexpr Index kRounds = 3;

Index samples_of(int worker, Index round) { return (worker + round) % 3 * 5; }

std::vector<float> moved_by(int worker, Index round, Index count) {
  return drawn(Key(worker).with(round), count);
}

std::vector<float> take_rounds(Loop& loop) {
  for (Index round = 1; round <= kRounds; ++round) {
    for (Loop::Worker& worker : loop.workers()) {
      worker.sent = moved_by(worker.number, round, std::ssize(worker.sent));
      for (size_t i = 0; i < worker.sent.size(); ++i) worker.sent[i] += loop.weights()[i];
      worker.samples = samples_of(worker.number, round);
    }
    loop.start();
    EXPECT_TRUE(loop.wait(60));
  }
  return {loop.weights().begin(), loop.weights().end()};
}

std::vector<float> in_a_job(const Rule& rule, int ranks, int threads) {
  std::vector<std::vector<float>> results(ranks);
  test::on_threads(std::string(ranks, 'a'), [&](const ProcessGroup& group) {
    const Layout layout(some_tensors(), rule, threads);
    Signals signals;
    std::vector<int> workers;
    for (int worker = group.rank(); worker < rule.workers; worker += ranks)
      workers.push_back(worker);
    Loop loop(layout, signals,
              make_group_exchange(layout, signals, group.rank(), ranks, make_swap(group, signals)),
              workers);
    results[group.rank()] = take_rounds(loop);
  });
  EXPECT_EQ(std::ranges::count(results, results.front()), ranks);
  return results.front();
}

std::vector<float> between_sites(const Rule& rule) {
  const std::string folder = fmt::format("{}store-{}", testing::TempDir(), std::random_device()());
  std::vector<std::vector<float>> results(rule.workers);
  std::vector<std::jthread> sites;
  sites.reserve(rule.workers);
  for (int site = 0; site < rule.workers; ++site) {
    sites.emplace_back([&, site] {
      const Layout layout(some_tensors(), rule);
      Signals signals;
      StoredRun run(folder, 60, signals);
      Loop loop(layout, signals, std::make_unique<StoreExchange>(layout, signals, run, site),
                std::array{site});
      run.join({rule, rule.workers, some_tensors(), digests_of_tensors(layout, loop.weights())},
               {site});
      results[site] = take_rounds(loop);
    });
  }
  sites.clear();
  std::filesystem::remove_all(folder);
  EXPECT_EQ(std::ranges::count(results, results.front()), rule.workers);
  return results.front();
}

TEST(OuterLoop, TakesNesterovsStepAlongTheWeightedMean) {
  const Rule rule{3, Codec::kFp32, 0, 0.7, 0.9};
  const std::vector<float> result = in_a_job(rule, 1, 1);
  const Index count = std::ssize(result);
  std::vector<double> weights(count);
  std::vector<double> momentum(count);
  for (Index round = 1; round <= kRounds; ++round) {
    std::vector<double> mean(count);
    for (int worker = 0; worker < rule.workers; ++worker) {
      const std::vector<float> moved = moved_by(worker, round, count);
      for (Index i = 0; i < count; ++i)
        mean[i] += moved[i] * static_cast<double>(samples_of(worker, round)) / 15;
    }
    for (Index i = 0; i < count; ++i) {
      momentum[i] = 0.9 * momentum[i] + mean[i];
      weights[i] += i >= count - 33 ? mean[i] : 0.7 * (mean[i] + 0.9 * momentum[i]);
    }
  }
  for (Index i = 0; i < count; ++i) ASSERT_NEAR(result[i], weights[i], 1e-5) << i;
}

TEST(OuterLoop, HasTheSameBitsOnAnyRanksAndThreadsAndBetweenSites) {
  for (const int workers : {2, 5}) {
    for (const Rule& rule :
         {Rule{workers, Codec::kFp32, 0, 1, 0.5}, Rule{workers, Codec::kFp16},
          Rule{workers, Codec::kTwoBit, 0, 1, 0.5, 9}, Rule{workers, Codec::kFp32, 0.03, 1, 0.5}}) {
      const std::vector<float> expected = in_a_job(rule, 1, 1);
      EXPECT_TRUE(in_a_job(rule, 2, 3) == expected);
      EXPECT_TRUE(in_a_job(rule, workers, 1) == expected);
      EXPECT_TRUE(between_sites(rule) == expected);
    }
  }
}

TEST(OuterLoop, HasTheSameBitsWithEverySetOfVectorInstructions) {
  for (const Codec codec :
       {Codec::kFp16, Codec::kBf16, Codec::kFourBit, Codec::kTwoBit, Codec::kOneBit}) {
    const Rule rule{3, codec, 0, 1, 0.5};
    const std::vector<float> expected = in_a_job(rule, 1, 1);
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      EXPECT_TRUE(in_a_job(rule, 1, 1) == expected) << hwy::TargetName(target);
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

// Without the remainder, the smaller half of a steady update would never be sent.
TEST(OuterLoop, SendsInTimeWhatTheSparseCodecHasLeftOut) {
  const Layout layout({{"matrix", {64, 64}}}, {1, Codec::kFp32, 0.25});
  Signals signals;
  Loop loop(layout, signals, make_group_exchange(layout, signals, 0, 1, {}), std::array{0});
  Loop::Worker& worker = loop.workers().front();
  worker.samples = 1;
  for (int round = 0; round < 40; ++round) {
    for (Index i = 0; i < 4096; ++i)
      worker.sent[i] = loop.weights()[i] + (i % 2 == 0 ? 2.0F : -1.0F);
    loop.start();
    ASSERT_TRUE(loop.wait(60));
  }
  for (Index i = 0; i < 4096; ++i)
    ASSERT_NEAR(loop.weights()[i] / (i % 2 == 0 ? 80 : -40), 0.8, 0.2);
}

class UpdateInParts : public testing::Test {
 protected:
  UpdateInParts() {
    const std::vector<float> values = drawn(Key(1), layout.values());
    const ConstBytes bytes = std::as_bytes(std::span(values));
    update.bytes.assign(bytes.begin(), bytes.end());
  }

  std::string complaint(const UpdateAddress& asked) {
    try {
      const auto get = [&](const std::string& name, Index most) -> std::optional<std::string> {
        return stored.contains(name) ? std::optional(stored[name].substr(0, most + 1))
                                     : std::nullopt;
      };
      return objects.read(asked, get).value().bytes == update.bytes ? "none" : "other bytes";
    } catch (const Unusable& fault) {
      return (fault.may_grow() ? "not yet: " : "") + std::string(fault.what());
    }
  }

  void write() {
    stored.clear();
    objects.write(address, update,
                  [&](const std::string& name, std::string_view bytes) { stored[name] = bytes; });
  }

  Layout layout{{{"matrix", {100, 100}}}, {2}};
  UpdateObjects objects{layout, 16000};
  UpdateAddress address{"run", 4, 1, "base"};
  Update update{1, 8};
  std::map<std::string, std::string> stored;
};

TEST_F(UpdateInParts, IsReadOnlyIfEveryPartIsWhole) {
  using testing::HasSubstr;
  write();
  ASSERT_EQ(stored.size(), 3);
  EXPECT_EQ(complaint(address), "none");
  for (const auto& [name, whole] : std::map(stored)) {
    for (const size_t length : {size_t{0}, size_t{20}, whole.size() - 1}) {
      stored[name] = whole.substr(0, length);
      EXPECT_THAT(complaint(address), testing::StartsWith("not yet"));
    }
    stored[name] = whole + "x";
    EXPECT_THAT(complaint(address), HasSubstr("too large"));
    for (const size_t place : {size_t{12}, whole.size() - 1}) {
      stored[name] = whole;
      stored[name][place] ^= 1;
      EXPECT_THAT(complaint(address), HasSubstr("is damaged"));
    }
    stored[name] = whole;
  }
  EXPECT_THAT(complaint({"other", 4, 1, "base"}), HasSubstr("another run"));
  EXPECT_THAT(complaint({"run", 4, 1, "other"}), HasSubstr("other weights"));
  stored["rounds/5/site-1"] = stored["rounds/4/site-1"];
  EXPECT_THAT(complaint({"run", 5, 1, "base"}), HasSubstr("site 1 in round 4"));
  std::fill_n(update.bytes.end() - 4, 4, std::byte{0xff});
  write();
  EXPECT_THAT(complaint(address), HasSubstr("values for matrix that are not finite"));
}

}  // namespace
}  // namespace lockstep::outer
