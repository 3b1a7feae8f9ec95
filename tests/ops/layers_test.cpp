#include <algorithm>
#include <numbers>

#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

using ops::Activation;

constexpr std::array kActivations{Activation::kIdentity, Activation::kRelu, Activation::kTanh,
                                  Activation::kSigmoid,  Activation::kGelu, Activation::kGeluTanh};

double activation(Activation kind, double x) {
  switch (kind) {
    case Activation::kIdentity: break;
    case Activation::kRelu: return std::max(x, 0.0);
    case Activation::kTanh: return std::tanh(x);
    case Activation::kSigmoid: return 1 / (1 + std::exp(-x));
    case Activation::kGelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  }
  return x;
}

using LayerOps = OnBackend;

TEST_P(LayerOps, ActivationsAndSlopesMatchTheirFormulas) {
  for (const Index columns : {1, 37, 64}) {
    Vector in = normal_values(9 * columns, 1, 3);
    std::ranges::copy(Vector{-200, 200, -20, 20, 1e-3F}, in.begin());
    const Vector bias = normal_values(columns, 2);
    for (const Activation kind : kActivations) {
      Vector sums;
      Exact outputs;
      Exact slopes;
      for (size_t i = 0; i < in.size(); ++i) {
        const double x = sums.emplace_back(in[i] + bias[i % columns]);
        outputs.push_back(activation(kind, x));
        slopes.push_back((activation(kind, x + 1e-6) - activation(kind, x - 1e-6)) / 2e-6);
      }
      const Floats out = blank(std::ssize(in));
      run(ops::Activate{kind, upload(in), upload(bias), out, columns});
      EXPECT_TRUE(close(download(out), outputs, 2e-6)) << static_cast<int>(kind);
      const Floats gradient = upload(Vector(in.size(), 1));
      run(ops::ActivateBackward{kind, slope_from_output(kind) ? out : upload(sums), gradient});
      EXPECT_TRUE(close(download(gradient), slopes, 5e-6)) << static_cast<int>(kind);
    }
  }
}

TEST_P(LayerOps, ActivationsKeepANan) {
  for (const Activation kind : kActivations) {
    const Floats values = upload(Vector{std::nanf("")});
    run(ops::Activate{kind, values, {}, values, 1});
    EXPECT_TRUE(std::isnan(download(values)[0])) << static_cast<int>(kind);
  }
}

TEST_P(LayerOps, DropoutKeepsTheMeanAndKeysItsMaskByRow) {
  constexpr Index kColumns = 333;
  const auto mask = [&](Index first_row, Index rows, Key key) {
    const Floats values = upload(Vector(rows * kColumns, 1));
    run(ops::Dropout{values, values, kColumns, 0.25F, key, first_row});
    return download(values);
  };
  const Vector whole = mask(0, 300, Key(1));
  const auto dropped = std::ranges::count(whole, 0.0F);
  EXPECT_NEAR(static_cast<double>(dropped) / static_cast<double>(whole.size()), 0.25, 0.005);
  EXPECT_EQ(std::ranges::count(whole, 1 / 0.75F), std::ssize(whole) - dropped);
  EXPECT_EQ(mask(298, 2, Key(1)), Vector(whole.end() - 2 * kColumns, whole.end()));
  EXPECT_NE(mask(0, 1, Key(1)), mask(1, 1, Key(1)));
  EXPECT_NE(mask(0, 1, Key(1)), mask(0, 1, Key(2)));
}

TEST_P(LayerOps, ColumnSumsReplaceOrAccumulate) {
  for (const auto& [rows, columns] : {std::pair<Index, Index>{1, 1}, {70, 515}, {300, 12}}) {
    const Vector matrix = normal_values(rows * columns, 3);
    for (const bool accumulate : {false, true}) {
      Exact expected(columns, accumulate ? 5 : 0);
      for (size_t i = 0; i < matrix.size(); ++i) expected[i % columns] += matrix[i];
      const Floats sums = upload(Vector(columns, 5));
      run(ops::ColumnSums{upload(matrix), sums, accumulate});
      EXPECT_TRUE(close(download(sums), expected, 3e-5));
    }
  }
}

TEST_P(LayerOps, AddUpMatchesADoubleSum) {
  for (const Index length : {0, 1, 63, 4097, 300001}) {
    const Vector values = normal_values(length, 4);
    const std::span<double> totals = upload(Exact{1, 2});
    run(ops::AddUp{ops::Summand::kValue, upload(values), totals.data()});
    run(ops::AddUp{ops::Summand::kSquare, upload(values), &totals[1]});
    const Exact expected{std::accumulate(values.begin(), values.end(), 1.0), 2 + power_of(values)};
    EXPECT_TRUE(close(download(totals), expected, 1e-6, std::sqrt(length))) << length;
  }
}

LOCKSTEP_TEST_ON(every_backend(), LayerOps);

Exact product(const ops::Matmul& shape, const Vector& left, const Vector& right) {
  Exact out(shape.rows * shape.columns, shape.accumulate ? 1 : 0);
  for (Index i = 0; i < std::ssize(out); ++i) {
    const Index row = i / shape.columns;
    const Index column = i % shape.columns;
    for (Index k = 0; k < shape.depth; ++k) {
      out[i] +=
          double{left[shape.left.transposed ? k * shape.rows + row : row * shape.depth + k]} *
          right[shape.right.transposed ? column * shape.depth + k : k * shape.columns + column];
    }
  }
  return out;
}

using Products = OnBackend;

TEST_P(Products, MatchATripleLoopInEveryLayout) {
  for (const auto& [rows, columns, depth] :
       {std::array<Index, 3>{1, 1, 1}, {5, 10, 33}, {300, 270, 7}, {17, 530, 40}, {53, 35, 531}}) {
    const Vector left = normal_values(rows * depth, 5);
    const Vector right = normal_values(depth * columns, 6);
    for (int variant = 0; variant < 8; ++variant) {
      const ops::Matmul op{{upload(left), (variant & 1) != 0},
                           {upload(right), (variant & 2) != 0},
                           upload(Vector(rows * columns, 1)),
                           rows,
                           columns,
                           depth,
                           (variant & 4) != 0};
      run(op);
      EXPECT_TRUE(close(download(op.out), product(op, left, right), 2e-5, std::sqrt(depth)))
          << variant;
    }
  }
}

LOCKSTEP_TEST_ON(every_backend(), Products);

TEST(CpuThreads, ChangeNoBitOfAProductOrASum) {
  constexpr Index kSide = 600;
  const Vector values = normal_values(kSide * kSide, 7);
  const auto results = [&](int threads) {
    Bench bench({}, threads);
    const Floats in = bench.upload(values);
    const Floats out = bench.blank(kSide * kSide);
    const std::span<double> total = bench.upload(Exact{0});
    bench.run(ops::Matmul{{in, true}, {in}, out, kSide, kSide, kSide});
    bench.run(ops::AddUp{ops::Summand::kSquare, out, total.data()});
    return std::pair(bench.download(out), bench.download(total));
  };
  const auto alone = results(1);
  for (const int threads : {2, 7}) EXPECT_TRUE(results(threads) == alone) << threads;
}

}  // namespace
}  // namespace lockstep::test
