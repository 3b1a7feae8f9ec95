#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

Exact product(const ops::Matmul& shape, const Vector& left, const Vector& right) {
  const Index rows = shape.out.rows;
  const Index columns = shape.out.columns;
  const Index depth = shape.depth();
  Exact out(rows * columns, shape.accumulate ? 1 : 0);
  for (Index i = 0; i < std::ssize(out); ++i) {
    const Index row = i / columns;
    const Index column = i % columns;
    for (Index k = 0; k < depth; ++k) {
      out[i] += double{left[shape.left.transposed ? k * rows + row : row * depth + k]} *
                right[shape.right.transposed ? column * depth + k : k * columns + column];
    }
  }
  return out;
}

using Products = OnBackend;

// The sums are fp32 whatever the operands are, so only the result's own rounding is allowed for.
TEST_P(Products, MatchATripleLoopInEveryLayoutAndType) {
  for (const auto& [rows, columns, depth] : {std::array<Index, 3>{1, 1, 1},
                                             {5, 10, 33},
                                             {300, 270, 7},
                                             {17, 530, 40},
                                             {13, 35, 1131},
                                             {197, 19, 1100}}) {
    const Vector left = exact_values(rows * depth, 5);
    const Vector right = exact_values(depth * columns, 6);
    for (int variant = 0; variant < 8; ++variant) {
      const bool flip_left = (variant & 1) != 0;
      const bool flip_right = (variant & 2) != 0;
      Exact expected;
      for (const auto& [type, out_type] : {std::pair{DType::kFp32, DType::kFp32},
                                           {DType::kBf16, DType::kFp32},
                                           {DType::kBf16, DType::kBf16},
                                           {DType::kFp16, DType::kFp16}}) {
        const ops::Matmul op{{matrix(left, flip_left ? rows : depth, type), flip_left},
                             {matrix(right, flip_right ? depth : columns, type), flip_right},
                             matrix(Vector(rows * columns, 1), columns, out_type),
                             (variant & 4) != 0};
        run(op);
        if (expected.empty()) expected = product(op, left, right);
        EXPECT_TRUE(close(download(op.out), expected, 1e-6 + rounding_of(out_type), 1e-3))
            << depth << " " << variant << " " << static_cast<int>(type);
      }
    }
  }
}

TEST_P(Products, ApplyTheirEpilogueAndKeepTheActivationsInput) {
  constexpr Index kHeight = 270;
  constexpr Index kColumns = 300;
  const Vector left = exact_values(kHeight * 2, 1);
  const Vector right = exact_values(2 * kColumns, 2);
  const Vector bias = exact_values(kColumns, 3);
  for (const DType type : kTypes) {
    const auto result = [&] { return matrix(Vector(kHeight * kColumns), kColumns, type); };
    const ops::Matmul op{.left = {matrix(left, 2, type)},
                         .right = {matrix(right, kColumns, type)},
                         .out = result(),
                         .epilogue = {upload(bias), ops::Activation::kRelu, {}, result()}};
    run(op);
    Exact expected = product(op, left, right);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] += bias[i % kColumns];
    EXPECT_TRUE(close(download(op.epilogue.pre_activation), expected, 2 * rounding_of(type), 2));
    for (double& value : expected) value = std::max(value, 0.0);
    EXPECT_TRUE(close(download(op.out), expected, 2 * rounding_of(type), 2));
  }
}

TEST_P(Products, ConvertWeightsOfAnotherTypeAsTheyReadThem) {
  for (const auto& [rows, columns, depth] :
       {std::array<Index, 3>{1, 70, 45}, {7, 9, 300}, {200, 33, 21}}) {
    const Vector left = exact_values(rows * depth, 5);
    const Vector right = normal_values(depth * columns, 6);
    for (const DType narrow : {DType::kBf16, DType::kFp16}) {
      const Vector rounded = download(matrix(right, columns, narrow));
      for (int variant = 0; variant < 8; ++variant) {
        const bool transposed = (variant & 1) != 0;
        const bool widens = (variant & 2) != 0;
        const ops::Matmul op{
            {matrix(left, depth, widens ? DType::kFp32 : narrow)},
            {matrix(right, transposed ? depth : columns, widens ? narrow : DType::kFp32),
             transposed, 0, (variant & 4) != 0},
            matrix(Vector(rows * columns), columns)};
        run(op);
        EXPECT_TRUE(close(download(op.out), product(op, left, rounded), 1e-5))
            << rows << " " << variant;
      }
    }
  }
}

TEST_P(Products, SeeNewWeightsUnderANewVersion) {
  constexpr Index kSide = 40;
  const Vector left = exact_values(kSide * kSide, 1);
  const Tensor weights = matrix(left, kSide, DType::kBf16);
  for (const Index version : {1, 2}) {
    const Vector right = exact_values(kSide * kSide, 1 + version);
    run(ops::cast(upload(right), weights));
    for (const bool transposed : {false, true, false}) {
      const ops::Matmul op{
          {matrix(left, kSide, DType::kBf16)}, {weights, transposed, version}, matrix(left, kSide)};
      run(op);
      EXPECT_TRUE(close(download(op.out), product(op, left, right), 1e-6));
    }
  }
}

LOCKSTEP_TEST_ON(every_backend(), Products);

TEST(CpuThreads, ChangeNoBitOfAProductOrASum) {
  constexpr Index kSide = 600;
  const Vector values = normal_values(kSide * kSide, 7);
  for (const DType type : kTypes) {
    const auto results = [&](int threads) {
      Bench bench({}, threads);
      const Tensor in = bench.matrix(values, kSide, type);
      const Tensor out = bench.matrix(values, kSide);
      const std::span<double> total = bench.upload(Exact{0});
      bench.run(ops::Matmul{{in, true}, {in}, out});
      bench.run(ops::ReduceSum{ops::Summand::kSquare, out, total.data()});
      return std::pair(bench.download(out), bench.download(total));
    };
    const auto alone = results(1);
    for (const int threads : {2, 7}) EXPECT_TRUE(results(threads) == alone) << threads;
  }
}

}  // namespace
}  // namespace lockstep::test
