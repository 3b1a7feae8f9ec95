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

TEST_P(LayerOps, ActivationsAndDerivativesMatchTheirFormulas) {
  for (const Index columns : {1, 37, 64}) {
    Vector in = normal_values(9 * columns, 1, 3);
    std::ranges::copy(Vector{-200, 200, -20, 20, 1e-3F}, in.begin());
    const Vector bias = normal_values(columns, 2);
    for (const Activation kind : kActivations) {
      Vector sums;
      Exact outputs;
      Exact derivatives;
      for (size_t i = 0; i < in.size(); ++i) {
        const double x = sums.emplace_back(in[i] + bias[i % columns]);
        outputs.push_back(activation(kind, x));
        derivatives.push_back((activation(kind, x + 1e-6) - activation(kind, x - 1e-6)) / 2e-6);
      }
      const Tensor out = matrix(in, columns);
      run(ops::Pointwise{matrix(in, columns), out, {upload(bias), kind}});
      EXPECT_TRUE(close(download(out), outputs, 2e-6)) << static_cast<int>(kind);
      const Floats gradient = upload(Vector(in.size(), 1));
      run(ops::ActivationBackward{kind, is_monotonic(kind) ? out.flat() : upload(sums), gradient});
      EXPECT_TRUE(close(download(gradient), derivatives, 5e-6)) << static_cast<int>(kind);
    }
  }
}

TEST_P(LayerOps, ActivationsKeepANan) {
  for (const Activation kind : kActivations) {
    const Floats values = upload(Vector{std::nanf("")});
    run(ops::Pointwise{values, values, {.activation = kind}});
    EXPECT_TRUE(std::isnan(download(values)[0])) << static_cast<int>(kind);
  }
}

TEST_P(LayerOps, DropoutKeepsTheMeanAndKeysItsMaskByRow) {
  constexpr Index kColumns = 333;
  const auto mask = [&](Index first_row, Index rows, Key key) {
    const Tensor values = matrix(Vector(rows * kColumns, 1), kColumns);
    run(ops::Dropout{values, values, 0.25F, key, first_row});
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
    const Vector values = normal_values(rows * columns, 3);
    for (const bool accumulate : {false, true}) {
      Exact expected(columns, accumulate ? 5 : 0);
      for (size_t i = 0; i < values.size(); ++i) expected[i % columns] += values[i];
      const Floats sums = upload(Vector(columns, 5));
      run(ops::ColumnSums{matrix(values, columns), sums, accumulate});
      EXPECT_TRUE(close(download(sums), expected, 3e-5));
    }
  }
}

TEST_P(LayerOps, ReduceSumMatchesADoubleSum) {
  for (const Index length : {0, 1, 63, 4097, 300001}) {
    const Vector values = normal_values(length, 4);
    const std::span<double> totals = upload(Exact{1, 2});
    run(ops::ReduceSum{ops::Summand::kValue, upload(values), totals.data()});
    run(ops::ReduceSum{ops::Summand::kSquare, upload(values), &totals[1]});
    const Exact expected{std::accumulate(values.begin(), values.end(), 1.0), 2 + power_of(values)};
    EXPECT_TRUE(close(download(totals), expected, 1e-6, std::sqrt(length))) << length;
  }
}

TEST_P(LayerOps, CastsRoundToNearestWithTiesToEven) {
  const auto rounded = [&](const Vector& values, DType type) {
    Vector repeated;  // Long enough for whole vectors and for a tail.
    for (int i = 0; i < 7; ++i) repeated.insert(repeated.end(), values.begin(), values.end());
    const Tensor out = matrix(Vector(repeated.size()), 1, type);
    run(ops::cast(upload(repeated), out));
    const Vector all = download(out);
    EXPECT_TRUE(same_bits(Vector(all.begin(), all.begin() + std::ssize(values)),
                          Vector(all.end() - std::ssize(values), all.end())));
    return Vector(all.begin(), all.begin() + std::ssize(values));
  };
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(rounded({257, 259, 257.01F, -0.1F, 3.4e38F}, DType::kBf16),
            (Vector{256, 260, 258, -0.10009765625F, kInfinity}));
  EXPECT_EQ(rounded({2049, 2051, 65519, -65520, 0x1p-24F}, DType::kFp16),
            (Vector{2048, 2052, 65504, -kInfinity, 0x1p-24F}));
  for (const DType type : kTypes) EXPECT_TRUE(std::isnan(rounded({float_of(0x7fffffff)}, type)[0]));
}

TEST(Tensors, RefuseAnotherTypeAndABlockOutsideThem) {
  Vector values(6);
  const Tensor tensor = Tensor(Floats(values)).with_columns(3);
  EXPECT_EQ(tensor.column_range({1, 3}).get<float>(1), &values[4]);
  EXPECT_THROW(tensor.get<Bf16>(), Error);
  EXPECT_THROW(tensor.row(2), Error);
  EXPECT_THROW(tensor.column_range({1, 3}).flat(), Error);
}

LOCKSTEP_TEST_ON(every_backend(), LayerOps);

}  // namespace
}  // namespace lockstep::test
