#include <algorithm>

#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr Index kRows = 5;

using Losses = OnBackend;

TEST_P(Losses, SoftmaxMatchesItsFormulaAtAnyOffset) {
  for (const Index columns : {1, 10, 129, 3000}) {
    Vector logits = normal_values(kRows * columns, 1, 3);
    for (Index i = 0; i < columns; ++i) logits[i] += 500;  // exp(500) overflows a float.
    std::vector<Index> labels;
    Exact losses;
    Exact scores;
    Exact gradient;
    for (Index row = 0; row < kRows; ++row) {
      const std::span<const float> own(&logits[row * columns], columns);
      const Index best = std::ranges::max_element(own) - own.begin();
      const Index label = labels.emplace_back(row % 2 == 0 ? best : row * 7 % columns);
      double total = 0;
      for (const double logit : own) total += std::exp(logit);
      losses.push_back(std::log(total) - own[label]);
      scores.push_back(label == best ? 1 : 0);
      for (Index i = 0; i < columns; ++i) {
        gradient.push_back(0.5 * (std::exp(double{own[i]}) / total - (i == label ? 1 : 0)));
      }
    }
    const ops::LossRows rows{matrix(logits, columns), blank(kRows), blank(kRows),
                             matrix(logits, columns), 0.5F};
    run(ops::SoftmaxLoss{rows, upload(labels)});
    EXPECT_TRUE(close(download(rows.losses), losses, 5e-6));
    EXPECT_TRUE(close(download(rows.scores), scores, 0));
    EXPECT_TRUE(close(download(rows.gradient), gradient, 2e-6));
  }
}

TEST_P(Losses, SoftmaxOverwrites16BitLogitsEvenWhereTheLabelIsAllButImpossible) {
  for (const float lead : {1.0F, 20.0F, 30.0F, 512.0F}) {
    Vector logits(1500, -2000);
    logits[3] = 0;
    logits[1499] = lead;
    const Tensor both = matrix(logits, std::ssize(logits), DType::kBf16);
    const ops::LossRows rows{both, blank(1), blank(1), both};
    run(ops::SoftmaxLoss{rows, upload(std::vector<Index>{3})});
    Exact gradient(logits.size());
    gradient[1499] = 1 / (1 + std::exp(-double{lead}));
    gradient[3] = -gradient[1499];
    EXPECT_TRUE(close(download(rows.losses), Exact{lead - std::log(gradient[1499])}, 1e-6));
    EXPECT_TRUE(close(download(both), gradient, rounding_of(DType::kBf16), 0));
  }
}

// The labels lie in a thread's first vector, in its second, and in the part of one that ends a row.
TEST_P(Losses, SoftmaxLeavesThePaddingOfItsRowsAlone) {
  for (const Index columns : {1003, 5003, 20003}) {
    const Index stride = padded_length(columns);
    const std::vector<Index> labels{0, columns / 2, columns - 1};
    const Vector logits = exact_values(3 * stride, 1);
    Exact losses;
    Exact expected(logits.begin(), logits.end());
    for (Index row = 0; row < 3; ++row) {
      const std::span<double> own(&expected[row * stride], columns);
      double total = 0;
      for (const double logit : own) total += std::exp(logit);
      losses.push_back(std::log(total) - own[labels[row]]);
      for (double& logit : own) logit = std::exp(logit) / total;
      own[labels[row]] -= 1;
    }
    for (const DType type : kTypes) {
      const Tensor padded = matrix(logits, stride, type);
      const Tensor both = padded.column_range({0, columns});
      const ops::LossRows rows{both, blank(3), blank(3), both};
      run(ops::SoftmaxLoss{rows, upload(labels)});
      EXPECT_TRUE(close(download(rows.losses), losses, 5e-6));
      EXPECT_TRUE(close(download(padded), expected, 1e-4 + rounding_of(type), 1e-4));
    }
  }
}

TEST_P(Losses, SoftmaxPredictsTheFirstOfEqualLogitsAndKeepsANan) {
  const Vector logits{1, 2, 2, 1, 2, 2, 1, 2, std::nanf("")};
  const ops::LossRows rows{matrix(logits, 3), blank(3), blank(3)};
  run(ops::SoftmaxLoss{rows, upload(std::vector<Index>{1, 2, 0})});
  EXPECT_EQ(download(rows.scores.column_range({0, 2})), (Vector{1, 0}));
  EXPECT_TRUE(std::isnan(download(rows.losses)[2]));
}

double distance(ops::Distance kind, double output, double target) {
  if (kind == ops::Distance::kSquared) return std::pow(output - target, 2);
  if (kind == ops::Distance::kAbsolute) return std::abs(output - target);
  return target * std::log1p(std::exp(-output)) + (1 - target) * std::log1p(std::exp(output));
}

TEST_P(Losses, DistancesMatchTheirFormulas) {
  for (const auto kind :
       {ops::Distance::kSquared, ops::Distance::kAbsolute, ops::Distance::kLogistic}) {
    for (const Index columns : {1, 19, 300}) {
      Vector outputs = normal_values(kRows * columns, 2, 2);
      outputs[0] = 150;
      outputs[1] = -150;
      const double share = 1.0 / static_cast<double>(columns);
      Vector targets;
      Exact losses(kRows);
      Exact scores(kRows);
      Exact gradient;
      for (Index i = 0; i < kRows * columns; ++i) {
        const double y = outputs[i];
        const double target = targets.emplace_back(i % 3 == 0 ? 1 : 0);
        const double right = (y > 0) == (target == 1) ? 1 : 0;
        losses[i / columns] += share * distance(kind, y, target);
        scores[i / columns] +=
            share * (kind == ops::Distance::kLogistic ? right : std::pow(y - target, 2));
        gradient.push_back(3 * share *
                           (distance(kind, y + 1e-6, target) - distance(kind, y - 1e-6, target)) /
                           2e-6);
      }
      const ops::LossRows rows{matrix(outputs, columns), blank(kRows), blank(kRows),
                               matrix(outputs, columns), 3};
      run(ops::DistanceLoss{kind, rows, matrix(targets, columns)});
      EXPECT_TRUE(close(download(rows.losses), losses, 1e-5));
      EXPECT_TRUE(close(download(rows.scores), scores, 1e-5));
      EXPECT_TRUE(close(download(rows.gradient), gradient, 1e-5, share));
    }
  }
}

LOCKSTEP_TEST_ON(every_backend(), Losses);

}  // namespace
}  // namespace lockstep::test
