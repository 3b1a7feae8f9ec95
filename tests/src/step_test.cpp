#include "tests/support/trainer.h"

namespace lockstep::test {
namespace {

// Softmax regression in double: the sum of the samples' gradients, weights first, and their loss.
std::pair<Exact, double> gradient_of(TestRank& trainer, Range indices) {
  const Vector weights = trainer.values_under("model/");
  const Selection selection = trainer.sampler.select(trainer.state, indices);
  Exact gradient(weights.size());
  double loss = 0;
  for (Index i = selection.indices.begin; i < selection.indices.end; ++i) {
    const Index sample = selection.sample_at(i);
    Vector inputs = trainer.data.features_of(sample);
    inputs.push_back(1);
    std::array<double, kClasses> odds{};
    for (size_t j = 0; j < weights.size(); ++j)
      odds[j % kClasses] += double{weights[j]} * inputs[j / kClasses];
    for (double& value : odds) value = std::exp(value);
    const double total = std::accumulate(odds.begin(), odds.end(), 0.0);
    loss -= std::log(odds[sample % kClasses] / total);
    for (Index j = 0; j < std::ssize(weights); ++j)
      gradient[j] += inputs[j / kClasses] *
                     (odds[j % kClasses] / total - (j % kClasses == sample % kClasses ? 1 : 0));
  }
  return {gradient, loss};
}

// The third batch has three samples, so with four shards one of them is empty.
TEST(Sum, TakesTheStepsOfSgdOnTheWholeBatch) {
  for (const auto& [nodes, shards] : {std::pair("a", 0), {"aa", 0}, {"abcd", 0}, {"aab", 4}}) {
    TrainSettings settings = settings_for(Codec::kFp32, ops::UpdateRule::kSgd, shards);
    settings.micro_batch = 2;
    on_threads(nodes, [&](const ProcessGroup& group) {
      TestRank trainer(group, settings);
      Exact momentum((kFeatures + 1) * kClasses);
      for (const Index samples : {10, 10, 3, 10}) {
        const auto [gradient, loss] = gradient_of(trainer, trainer.sampler.batch_at(trainer.state));
        const Vector before = trainer.values_under("model/");
        Exact expected(before.size());
        for (size_t i = 0; i < before.size(); ++i) {
          momentum[i] = 0.5 * momentum[i] + gradient[i] / static_cast<double>(samples);
          expected[i] = before[i] - 0.01 * momentum[i];
        }
        const StepResult result = trainer.step();
        EXPECT_EQ(result.predictions, samples);
        EXPECT_NEAR(result.totals.loss, loss, 1e-4);
        EXPECT_TRUE(close(trainer.values_under("model/"), expected, 2e-8));
      }
    });
  }
}

TEST(Vote, MovesEachWeightAsMostShardsMomentaPoint) {
  for (const std::string nodes : {"a", "ab", "abc"}) {
    on_threads(nodes, [&](const ProcessGroup& group) {
      TestRank trainer(group, settings_for(Codec::kVote, ops::UpdateRule::kSignum, 3));
      std::vector<Exact> momenta(3, Exact(kFeatures * kClasses));
      for (int step = 0; step < 4; ++step) {
        std::vector<int> margins(kFeatures * kClasses);
        for (int shard = 0; shard < 3; ++shard) {
          const Range indices = trainer.sampler.shard_at(trainer.state, shard);
          const Exact gradient = gradient_of(trainer, indices).first;
          for (size_t i = 0; i < margins.size(); ++i) {
            momenta[shard][i] =
                std::midpoint(momenta[shard][i], gradient[i] / static_cast<double>(indices.size()));
            margins[i] += momenta[shard][i] > 0 ? 1 : -1;
          }
        }
        const Vector before = trainer.values_under("model/dense_1/weight");
        trainer.step();
        const Vector after = trainer.values_under("model/dense_1/weight");
        int wrong = 0;
        for (size_t i = 0; i < margins.size(); ++i)
          wrong += std::abs(before[i] - after[i] - std::copysign(0.01, margins[i])) > 1e-6 ? 1 : 0;
        EXPECT_LE(wrong, 1);  // Rounding may turn a momentum that is almost zero.
      }
    });
  }
}

TEST(EveryReduction, GivesAllRanksTheSameBitsOnAnyNumberOfThem) {
  for (const TrainSettings& settings : every_reduction()) {
    TestRank alone(ProcessGroup(), settings);
    const Vector initial = alone.values_under("model/");
    while (alone.state.step < 5) alone.step();
    EXPECT_NE(alone.values_under("model/"), initial);
    for (const std::string nodes : {"ab", "aab"}) {
      on_threads(nodes, [&](const ProcessGroup& group) {
        TestRank trainer(group, settings);
        while (trainer.state.step < 5) trainer.step();
        EXPECT_TRUE(same_bits(trainer.values_under("model/"), alone.values_under("model/")));
      });
    }
  }
}

TEST(EveryReduction, SkipsAStepThatIsBadOnOneRankAndPassesOnRequests) {
  for (const TrainSettings& settings : every_reduction()) {
    on_threads("abc", [&](const ProcessGroup& group) {
      TestRank trainer(group, settings);
      EXPECT_EQ(trainer.step(group.rank() == 1 ? kStopRequest : kNoRequest).notices.requests,
                kStopRequest);
      trainer.data.is_poisoned = group.rank() == 2;
      trainer.step();  // Its samples were read ahead.
      const Vector before = trainer.values_under("");
      const StepResult result = trainer.step();
      ASSERT_EQ(result.notices.faults.size(), 1);
      const Fault& fault = result.notices.faults.front();
      EXPECT_EQ(fault.rank, 2);
      EXPECT_EQ(fault.tensor, "the output of dense_1");
      EXPECT_EQ(trainer.state.updates, 2);
      EXPECT_TRUE(same_bits(trainer.values_under(""), before));
    });
  }
}

}  // namespace
}  // namespace lockstep::test
