// Aligned ops, which take the tensor cores. Small ones are enough to show a wrong layout or
// epilogue.
#include <fmt/format.h>

#include "ops/base/text.h"
#include "src/diagnose/selftest/trials.h"

namespace lockstep::selftest {
namespace {

using ops::Activation;
using Prepare = std::function<Trial(Workbench&)>;

// Each of the three types that tensor cores take. The workbench's fp32 stands for TF32.
void add_in_each_type(Checks& checks, const std::string& name, const Prepare& prepare) {
  constexpr double kTf32Tolerance = 4e-3;
  for (const auto& [word, type] : std::array<Named<DType>, 3>{
           {{"tf32", DType::kFp32}, {"bf16", DType::kBf16}, {"fp16", DType::kFp16}}}) {
    checks.push_back(
        {fmt::format("{} in {}", name, word), kTf32Tolerance, prepare, Types::kFp16, type});
  }
}

Trial dense_forward(Workbench& on, Activation activation) {
  constexpr Index kRows = 72;
  constexpr Index kDepth = 64;
  constexpr Index kColumns = 136;
  ops::Matmul op{.left = {on.random(kRows, kDepth, -1, 1)},
                 .right = {on.random(kDepth, kColumns, -0.25F, 0.25F)},
                 .out = on.random(kRows, kColumns),
                 .epilogue = {on.vector(kColumns), activation},
                 .tf32 = true};
  if (!is_monotonic(activation)) op.epilogue.pre_activation = on.random(kRows, kColumns);
  if (op.out.is_16_bit()) {
    const Tensor working_bias = on.random(1, kColumns);
    on.stream().run(ops::cast(op.epilogue.bias, working_bias));
    op.working_bias = working_bias;
  }
  return {op, {op.out, op.epilogue.pre_activation}};
}

// The three products of a tied head, whose vocabulary is no round number.
void add_head_checks(Checks& checks) {
  static constexpr Index kRows = 40;
  static constexpr Index kWidth = 32;
  static constexpr Index kTokens = 131;
  const auto logits = [](Workbench& on) {
    Tensor padded = on.random(kRows, padded_length(kTokens)).column_range({0, kTokens});
    padded.is_padded = true;
    return padded;
  };
  const auto trial = [](ops::Matmul op) {
    op.tf32 = true;
    return Trial{op, {op.out}};
  };
  add_in_each_type(checks, "logits", [=](Workbench& on) {
    return trial({{on.random(kRows, kWidth)}, {on.random(kTokens, kWidth), true}, logits(on)});
  });
  add_in_each_type(checks, "logits to input", [=](Workbench& on) {
    return trial({{logits(on)}, {on.random(kTokens, kWidth)}, on.random(kRows, kWidth)});
  });
  add_in_each_type(checks, "logits to weights", [=](Workbench& on) {
    return trial(
        {{logits(on), true}, {on.random(kRows, kWidth)}, on.floats(kTokens, kWidth), true});
  });
}

Trial convolution(Workbench& on, ops::Convolve::Kind kind) {
  using Kind = ops::Convolve::Kind;
  constexpr Index kSamples = 2;
  constexpr Index kFilters = 24;
  // No two sides are alike, so that a mix-up shows.
  constexpr ops::Window kWindow{{10, 5, 3, 2, 1}, {7, 7, 5, 1, 2}, 16};
  const auto images = [&] { return on.random(kSamples * kWindow.pixels_in(), kWindow.channels); };
  const auto outputs = [&] { return on.random(kSamples * kWindow.pixels_out(), kFilters); };
  ops::Convolve op{kind, kWindow, images(), on.random(kWindow.patch(), kFilters), outputs()};
  op.out = kind == Kind::kForward         ? outputs()
           : kind == Kind::kInputGradient ? images()
                                          : on.floats(kWindow.patch(), kFilters);
  op.accumulate = kind != Kind::kForward;
  if (kind == Kind::kForward) op.epilogue = {on.vector(kFilters), Activation::kRelu};
  op.tf32 = true;
  return {op, {op.out}};
}

Trial attention(Workbench& on, bool backward, Index workspace_limit = 0, Index window = 0) {
  constexpr Index kSamples = 2;
  constexpr Index kHeadSize = 64;
  ops::Attention op{.seq_len = 72,
                    .heads = 4,
                    .kv_heads = 2,
                    .workspace_limit = workspace_limit,
                    .window = window};
  const Index rows = kSamples * op.seq_len;
  op.qkv = on.random(rows, (op.heads + 2 * op.kv_heads) * kHeadSize, -1, 1);
  op.log_sum_exp = on.floats(kSamples, op.heads * op.seq_len);
  op.out = on.random(rows, op.heads * kHeadSize);
  if (backward) {
    on.stream().run(op);
    op.output = op.out;
    op.grad_output = on.random(rows, op.out.columns);
    op.out = on.random(rows, op.qkv.columns);
  }
  return {op, {op.out, op.log_sum_exp}};
}

}  // namespace

Checks library_checks() {
  using Kind = ops::Convolve::Kind;
  Checks checks;
  for (const Named<Activation>& activation :
       std::array<Named<Activation>, 3>{{{"dense", Activation::kIdentity},
                                         {"dense, relu", Activation::kRelu},
                                         {"dense, gelu", Activation::kGeluTanh}}}) {
    add_in_each_type(checks, std::string(activation.name),
                     [=](Workbench& on) { return dense_forward(on, activation.value); });
  }
  add_head_checks(checks);
  for (const Named<Kind>& kind :
       std::array<Named<Kind>, 3>{{{"conv", Kind::kForward},
                                   {"conv to input", Kind::kInputGradient},
                                   {"conv to weights", Kind::kWeightGradient}}}) {
    add_in_each_type(checks, std::string(kind.name),
                     [=](Workbench& on) { return convolution(on, kind.value); });
  }
  for (const Named<DType>& type :
       std::array<Named<DType>, 2>{{{"bf16", DType::kBf16}, {"fp16", DType::kFp16}}}) {
    for (const bool backward : {false, true}) {
      checks.push_back({fmt::format("fused attention{} in {}", backward ? " back" : "", type.name),
                        1e-4, [=](Workbench& on) { return attention(on, backward); }, Types::kFp16,
                        type.value});
    }
  }
  // These are split as a long context would be: by key/value head, and then into single heads.
  for (const Named<Index>& limit :
       std::array<Named<Index>, 2>{{{"by group", 120'000}, {"by head", 1}}}) {
    checks.push_back({fmt::format("attention back {}", limit.name), 1e-4,
                      [=](Workbench& on) { return attention(on, true, limit.value); }, Types::kFp16,
                      DType::kBf16});
  }
  checks.push_back({"attention back, window", 1e-4,
                    [](Workbench& on) { return attention(on, true, 0, 20); }, Types::kFp16,
                    DType::kBf16});
  return checks;
}

}  // namespace lockstep::selftest
