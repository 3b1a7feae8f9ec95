#include "src/optim/optimizer.h"

#include <algorithm>

#include "src/model/model.h"
#include "src/optim/rate_schedule.h"
#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

using ops::UpdateRule;

// One weight under the rules as their papers state them.
struct Reference {
  double weight = 0;
  double first = 0;
  double second = 0;

  void step(const OptimizerSettings& settings, double gradient, bool decays, int number) {
    const double rate = settings.rate.value_or(0);
    const double decay = decays ? settings.decay.value_or(0) : 0;
    const double epsilon = settings.epsilon.value_or(0);
    if (settings.clip_value > 0)
      gradient = std::clamp(gradient, -settings.clip_value, settings.clip_value);
    if (settings.rule == UpdateRule::kAdamW || settings.is_muon() || settings.steps_by_sign()) {
      weight -= rate * decay * weight;
    } else {
      gradient += decay * weight;
    }
    if (settings.rule == UpdateRule::kSgd) {
      first = settings.momentum.value_or(0) * first + gradient;
      weight -= rate * first;
    } else if (settings.rule == UpdateRule::kSignum) {
      first += (1 - settings.momentum.value_or(0)) * (gradient - first);
      weight -= std::copysign(rate, first);
    } else if (settings.rule == UpdateRule::kLion) {
      weight -= std::copysign(rate, std::lerp(gradient, first, settings.beta1.value_or(0)));
      first = std::lerp(gradient, first, settings.beta2.value_or(0));
    } else if (settings.rule == UpdateRule::kAdagrad) {
      first += gradient * gradient;
      weight -= rate * gradient / std::sqrt(first + epsilon);
    } else {
      const double beta1 = settings.beta1.value_or(0);
      const double beta2 = settings.beta2.value_or(0);
      first = beta1 * first + (1 - beta1) * gradient;
      second = beta2 * second + (1 - beta2) * gradient * gradient;
      weight -= rate * first / (1 - std::pow(beta1, number)) /
                (std::sqrt(second / (1 - std::pow(beta2, number))) + epsilon);
    }
  }
};

class Optimizers : public OnBackend {
 protected:
  // Muon leaves an output layer to AdamW. Its own step is checked against PyTorch's.
  void check(OptimizerSettings settings) {
    settings.resolve();
    Model model(settings.is_muon() ? "dense(70)" : "dense(70) dense(3)", {61}, 3);
    model.allocate(device(), stream(), {1, 1});
    Parameters& parameters = model.parameters();
    Optimizer optimizer(settings, parameters, device(), stream());
    const Vector start = normal_values(parameters.flat_size(), 1);
    write(start, parameters.values());
    std::vector<Reference> references(start.size());
    for (size_t i = 0; i < start.size(); ++i) references[i].weight = start[i];

    constexpr float kScale = 0.25F;
    for (int step = 1; step <= 10; ++step) {
      const Vector gradient =
          normal_values(parameters.flat_size(), 10 + step, static_cast<float>(step));
      const double norm = kScale * std::sqrt(power_of(gradient));
      const double shrink = settings.clip_norm > 0 ? std::min(1.0, settings.clip_norm / norm) : 1;
      const ops::NormClip clip{.squares = upload(Exact{power_of(gradient), 0}).data()};
      optimizer.step({upload(gradient), kScale, clip}, settings.rate.value_or(0), step);
      for (Index i = 0; i < std::ssize(gradient); ++i) {
        references[i].step(settings, kScale * shrink * gradient[i], i < parameters.decaying().end,
                           step);
      }
    }
    Exact expected(references.size());
    std::ranges::transform(references, expected.begin(), &Reference::weight);
    EXPECT_TRUE(close(download(parameters.values()), expected, 1e-5))
        << name_in(kOptimizers, settings.rule);
  }
};

TEST_P(Optimizers, MatchAPlainReferenceWithTheirDefaults) {
  for (const auto& [name, rule] : kOptimizers) check({.rule = rule});
}

TEST_P(Optimizers, MatchAPlainReferenceWithDecayAndClipping) {
  for (const auto& [name, rule] : kOptimizers) {
    check({rule, 0.05, 0.9, 0.8, 0.95, 1e-3, 0.1, /*clip_norm=*/80, /*clip_value=*/1.5});
  }
}

// Adam's first step is the rate, whatever the gradient. Here the codec made 36% of the power.
TEST_P(Optimizers, AdamLeavesTheCodecsNoiseOutOfItsMeanSquare) {
  OptimizerSettings settings{.rule = UpdateRule::kAdam};
  settings.resolve();
  Model model("dense(70) dense(3)", {61}, 3);
  model.allocate(device(), stream(), {1, 1});
  Parameters& parameters = model.parameters();
  const ops::NormClip clip{0, upload(Exact{100, 7}).data(), 0.8, 16};
  Optimizer optimizer(settings, parameters, device(), stream());
  optimizer.step({upload(Vector(parameters.flat_size(), 2)), 1, clip, true}, 0.1, 1);
  const Vector weights = download(parameters.values());
  EXPECT_NEAR(weights.front(), -0.1 / 0.8, 1e-5);
  EXPECT_NEAR(weights[parameters.fp32().begin], -0.1, 1e-5);
}

LOCKSTEP_TEST_ON(every_backend(), Optimizers);

TEST(RateSchedule, FollowsCosineStepsAndWarmUp) {
  RateSchedule schedule;
  schedule.parse("cosine");
  EXPECT_DOUBLE_EQ(schedule.rate(2, 0, 100, 1), 2);
  EXPECT_NEAR(schedule.rate(2, 50, 100, 1), 1, 1e-12);
  schedule.parse("3:0.5,5:0.25");
  EXPECT_DOUBLE_EQ(schedule.rate(2, 10, 100, 2), 2);
  EXPECT_DOUBLE_EQ(schedule.rate(2, 10, 100, 4), 0.5);
  EXPECT_DOUBLE_EQ(schedule.rate(2, 10, 100, 5), 0.25);
  schedule.warmup = 4;
  EXPECT_DOUBLE_EQ(schedule.rate(2, 0, 100, 1), 0.5);
  EXPECT_DOUBLE_EQ(schedule.rate(2, 3, 100, 1), 2);
}

}  // namespace
}  // namespace lockstep::test
