#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr Index kSequences = 2;
constexpr Index kHeadSize = 5;

// Attention by its definition, one query at a time.
struct PlainAttention {
  PlainAttention(const ops::Attention& op, const Vector& qkv, const Vector& grad_output)
      : out(grad_output.size()), grad_qkv(qkv.size()) {
    const Index size = op.head_size();
    const double scale = 1 / std::sqrt(static_cast<double>(size));
    for (Index number = 0; number < op.samples() * op.heads * op.seq_len; ++number) {
      const Index position = number % op.seq_len;
      const Index head = number / op.seq_len % op.heads;
      const Index first_row = number / op.seq_len / op.heads * op.seq_len;
      const Index key_head = op.heads + head / (op.heads / op.kv_heads);
      const auto in_qkv = [&](Index at, Index which) {
        return (first_row + at) * op.qkv.columns + which * size;
      };
      const auto dot = [&](const float* a, const float* b) {
        return std::inner_product(a, a + size, b, 0.0);
      };
      const Index query = in_qkv(position, head);
      const Index own = ((first_row + position) * op.heads + head) * size;
      Exact weights(op.causal ? position + 1 : op.seq_len);
      Exact grad_weights(weights.size());
      for (Index at = 0; at < std::ssize(weights); ++at) {
        weights[at] = std::exp(scale * dot(&qkv[query], &qkv[in_qkv(at, key_head)]));
        if (op.window > 0 && at <= position - op.window) weights[at] = 0;
        grad_weights[at] = dot(&grad_output[own], &qkv[in_qkv(at, key_head + op.kv_heads)]);
      }
      const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
      const double mean =
          std::inner_product(weights.begin(), weights.end(), grad_weights.begin(), 0.0) / total;
      log_sum_exp.push_back(std::log(total));
      for (Index at = 0; at < std::ssize(weights); ++at) {
        const double weight = weights[at] / total;
        const double grad_score = weight * (grad_weights[at] - mean) * scale;
        const Index key = in_qkv(at, key_head);
        const Index value = in_qkv(at, key_head + op.kv_heads);
        for (Index i = 0; i < size; ++i) {
          out[own + i] += weight * qkv[value + i];
          grad_qkv[value + i] += weight * grad_output[own + i];
          grad_qkv[query + i] += grad_score * qkv[key + i];
          grad_qkv[key + i] += grad_score * qkv[query + i];
        }
      }
    }
  }

  Exact out;
  Exact log_sum_exp;
  Exact grad_qkv;
};

using AttentionOps = OnBackend;

TEST_P(AttentionOps, MatchTheirDefinitionWithSharedKeysAndOverSeveralTiles) {
  for (ops::Attention op : {ops::Attention{.seq_len = 1, .heads = 1, .kv_heads = 1},
                            {.seq_len = 19, .heads = 6, .kv_heads = 2},
                            {.seq_len = 70, .heads = 2, .kv_heads = 2, .causal = false},
                            {.seq_len = 110, .heads = 2, .kv_heads = 1, .window = 13},
                            {.seq_len = 261, .heads = 2, .kv_heads = 1}}) {
    const Index rows = kSequences * op.seq_len;
    const Index width = (op.heads + 2 * op.kv_heads) * kHeadSize;
    const Vector qkv = exact_values(rows * width, 1);
    const Vector grad_output = exact_values(rows * op.heads * kHeadSize, 2);
    op.qkv = matrix(qkv, width);
    const PlainAttention expected(op, qkv, grad_output);
    for (const DType type : kTypes) {
      SCOPED_TRACE(fmt::format("{} positions in type {}", op.seq_len, static_cast<int>(type)));
      const double noise = 1e-12 + rounding_of(type) * rounding_of(type);
      op.qkv = matrix(qkv, width, type);
      op.log_sum_exp = matrix(Vector(rows * op.heads), op.heads * op.seq_len);
      op.grad_output = {};
      op.out = matrix(grad_output, op.heads * kHeadSize, type);
      run(op);
      EXPECT_LT(noise_in(download(op.out), expected.out), noise);
      EXPECT_TRUE(close(download(op.log_sum_exp), expected.log_sum_exp, 1e-6));
      op.grad_output = matrix(grad_output, op.heads * kHeadSize, type);
      op.out = matrix(qkv, width, type);
      run(op);
      EXPECT_LT(noise_in(download(op.out), expected.grad_qkv), noise);
    }
  }
}

// A head needs about 17,000 bytes on the simulated GPU. So the limits split these three samples in
// two, then by key/value head, then each group of three heads unevenly, and last into single heads.
// The odd context leaves most calls' statistics unaligned.
TEST_P(AttentionOps, MatchTheirDefinitionWhenTheBackwardPassIsSplit) {
  constexpr Index kSamples = 3;
  constexpr Index kSize = 8;
  ops::Attention op{.seq_len = 19, .heads = 9, .kv_heads = 3};
  const Index rows = kSamples * op.seq_len;
  const Index width = (op.heads + 2 * op.kv_heads) * kSize;
  const Vector qkv = exact_values(rows * width, 1);
  const Vector grad_output = exact_values(rows * op.heads * kSize, 2);
  op.qkv = matrix(qkv, width, DType::kBf16);
  op.log_sum_exp = matrix(Vector(rows * op.heads), op.heads * op.seq_len);
  op.output = op.out = matrix(grad_output, op.heads * kSize, DType::kBf16);
  run(op);
  const PlainAttention expected(op, qkv, grad_output);
  op.grad_output = matrix(grad_output, op.heads * kSize, DType::kBf16);
  for (const Index limit : {350'000, 110'000, 40'000, 1}) {
    SCOPED_TRACE(limit);
    op.workspace_limit = limit;
    op.out = matrix(qkv, width, DType::kBf16);
    for (const PlanCheck& check : device().adopt_plans(std::array<Op, 1>{op}))
      EXPECT_FALSE(check.is_wrong) << check.fault;
    run(op);
    EXPECT_LT(noise_in(download(op.out), expected.grad_qkv),
              std::pow(rounding_of(DType::kBf16), 2));
  }
}

LOCKSTEP_TEST_ON(every_device(), AttentionOps);

}  // namespace
}  // namespace lockstep::test
