#include "src/diagnose/selftest/trials.h"

#include <numeric>

#include "collectives/method.h"
#include "src/optim/optimizer.h"

namespace lockstep::selftest {
namespace {

void add_array_checks(Checks& checks) {
  checks.push_back({"copy", 0,
                    [](Workbench& on) {
                      const Tensor to = on.matrix();
                      return Trial{ops::Copy{on.matrix().bytes(), to.bytes()}, {to}, 8};
                    },
                    Types::kFp32});
  checks.push_back({"zero", 0,
                    [](Workbench& on) {
                      const Tensor values = on.matrix();
                      return Trial{ops::Zero{values.bytes()}, {values}, 4};
                    },
                    Types::kFp32});
  checks.push_back(
      {"sum of squares", 1e-5,
       [](Workbench& on) {
         auto* total = reinterpret_cast<double*>(on.zeros(sizeof(double)).data());
         return Trial{ops::ReduceSum{ops::Summand::kSquare, on.matrix(), total}, {}, 4, total};
       },
       Types::kFp32});
  checks.push_back({"squares of rows", 1e-5,
                    [](Workbench& on) {
                      const ops::RowSquares op{on.matrix(), on.vector(on.rows)};
                      return Trial{op, {op.out}, 4};
                    },
                    Types::kFp32});
  checks.push_back({"add", 0,
                    [](Workbench& on) {
                      const ops::Pointwise op = ops::add(on.matrix(), on.matrix(), on.matrix());
                      return Trial{op, {op.out}, 12};
                    },
                    Types::kFp16});
  for (const bool widens : {false, true}) {
    checks.push_back({widens ? "cast to fp32" : "cast from fp32", 0,
                      [=](Workbench& on) {
                        const ops::Pointwise op = widens
                                                      ? ops::cast(on.matrix(), on.float_matrix())
                                                      : ops::cast(on.float_matrix(), on.matrix());
                        return Trial{op, {op.out}, 8};
                      },
                      Types::kFp16});
  }
  checks.push_back(
      {"axpby", 1e-6, [](Workbench& on) {
         std::vector<double> squares(on.rows);
         std::iota(squares.begin(), squares.end(), 7);
         const ops::Axpby op{
             on.float_matrix(),        0.7F, on.matrix(), -0.3F, on.float_matrix(), on.matrix(),
             on.upload(squares).data()};
         return Trial{op, {op.out, op.copy}, 16};
       }});
  checks.push_back(
      {"axpby in place", 1e-6, [](Workbench& on) {
         const Tensor values = on.matrix();
         return Trial{ops::Axpby{values, 0.7F, values, -0.3F, on.float_matrix()}, {values}, 12};
       }});
  checks.push_back({"piecewise linear", 1e-6, [](Workbench& on) {
                      const ops::PiecewiseLinear op{on.matrix(), on.matrix(), 0.7F,
                                                    -0.2F,       on.matrix(), 0.3F};
                      return Trial{op, {op.out}, 12};
                    }});
  checks.push_back({"column sums", 1e-4, [](Workbench& on) {
                      const ops::ColumnSums op{on.matrix(0, 1), on.vector(on.columns), true};
                      return Trial{op, {op.sums}, 4};
                    }});
}

// The shapes take the operands through every layout, and the result through both types.
Trial product(Workbench& on, bool tf32) {
  const Index depth = on.rows % 8 == 0 ? 40 : 33;  // Aligned products take other kernels.
  const auto operand = [&](Index rows, Index columns, bool transposed) {
    return ops::Operand{transposed ? on.random(columns, rows) : on.random(rows, columns),
                        transposed};
  };
  const bool flipped = on.rows % 2 == 1;
  const ops::Matmul op{.left = operand(on.rows, depth, flipped),
                       .right = operand(depth, on.columns, on.rows > on.columns),
                       .out = on.rows % 3 == 1 ? on.float_matrix() : on.matrix(),
                       .accumulate = !flipped,
                       .tf32 = tf32};
  return {op, {op.out}};
}

void add_product_checks(Checks& checks) {
  checks.push_back(
      {"product", 1e-4, [](Workbench& on) { return product(on, false); }, Types::kFp16});
  checks.push_back(
      {"product tf32", 4e-3, [](Workbench& on) { return product(on, true); }, Types::kFp32});
  checks.push_back(
      {"product with fp32 rows", 1e-4,
       [](Workbench& on) {
         constexpr Index kDepth = 7;
         const Tensor rows = on.floats(on.rows, kDepth);
         const ops::Matmul op{{rows}, {on.random(kDepth, on.columns)}, on.float_matrix()};
         return Trial{op, {op.out}};
       },
       Types::kFp16});
  checks.push_back(
      {"product, bias and gelu", 1e-4, [](Workbench& on) {
         constexpr Index kDepth = 7;
         const ops::Matmul op{
             .left = {on.random(on.rows, kDepth)},
             .right = {on.random(kDepth, on.columns)},
             .out = on.matrix(),
             .epilogue = {on.vector(on.columns), ops::Activation::kGeluTanh, {}, on.matrix()}};
         return Trial{op, {op.out, op.epilogue.pre_activation}};
       }});
}

void add_layer_checks(Checks& checks) {
  using ops::Activation;
  for (const Named<Activation>& activation :
       std::array<Named<Activation>, 5>{{{"relu", Activation::kRelu},
                                         {"tanh", Activation::kTanh},
                                         {"sigmoid", Activation::kSigmoid},
                                         {"gelu", Activation::kGelu},
                                         {"gelu(approx)", Activation::kGeluTanh}}}) {
    const Types types = activation.value == Activation::kRelu ? Types::kBf16 : Types::kFp32;
    checks.push_back({fmt::format("bias and {}", activation.name), 1e-5,
                      [=](Workbench& on) {
                        const ops::Pointwise op{
                            on.matrix(), on.matrix(), {on.vector(on.columns), activation.value}};
                        return Trial{op, {op.out}, 8};
                      },
                      types});
    checks.push_back(
        {fmt::format("{} backward", activation.name), 1e-5,
         [=](Workbench& on) {
           const ops::ActivationBackward op{activation.value, on.matrix(-1, 1), on.matrix()};
           return Trial{op, {op.gradient}, 12};
         },
         types});
  }
  checks.push_back({"bias and gelu backward", 1e-4, [](Workbench& on) {
                      const ops::EpilogueBackward op{
                          {Activation::kGeluTanh, on.matrix(), on.matrix(0, 1)},
                          on.vector(on.columns)};
                      return Trial{op, {op.activation.gradient, op.grad_bias}, 12};
                    }});
  checks.push_back({"dropout", 0, [](Workbench& on) {
                      const ops::Dropout op{on.matrix(), on.matrix(), 0.3F, Key(1), 5};
                      return Trial{op, {op.out}, 8};
                    }});
}

void add_loss_checks(Checks& checks) {
  // As in training, the gradient overwrites the outputs.
  const auto rows_on = [](Workbench& on) {
    const Tensor outputs = on.matrix();
    return ops::LossRows{outputs, on.vector(on.rows), on.vector(on.rows), outputs, 0.5F};
  };
  checks.push_back(
      {"softmax loss", 1e-4, [=](Workbench& on) {
         const ops::LossRows rows = rows_on(on);
         const ops::SoftmaxLoss op{rows, on.indices(on.rows, on.columns),
                                   on.rows % 2 == 0 ? 0.1F : 0, on.vector(on.rows)};
         return Trial{op, {rows.losses, rows.scores, rows.gradient, op.in_top_five}, 8};
       }});
  checks.push_back(
      {"softmax loss, padded", 1e-4, [](Workbench& on) {
         const Tensor padded = on.random(on.rows, round_up(on.columns, 8));
         const Tensor logits = padded.column_range({0, on.columns});
         const ops::LossRows rows{logits, on.vector(on.rows), on.vector(on.rows), logits};
         return Trial{ops::SoftmaxLoss{rows, on.indices(on.rows, on.columns)},
                      {rows.losses, rows.scores, padded}};
       }});
  for (const Named<ops::Distance>& distance :
       std::array<Named<ops::Distance>, 3>{{{"mse", ops::Distance::kSquared},
                                            {"mae", ops::Distance::kAbsolute},
                                            {"logistic", ops::Distance::kLogistic}}}) {
    checks.push_back(
        {fmt::format("{} loss", distance.name), 1e-4,
         [=](Workbench& on) {
           const ops::LossRows rows = rows_on(on);
           const ops::DistanceLoss op{distance.value, rows, on.float_matrix(0, 1),
                                      on.vector(on.rows), on.vector(on.columns)};
           return Trial{op, {rows.losses, rows.scores, rows.gradient, op.absolute_errors}, 12};
         },
         distance.value == ops::Distance::kSquared ? Types::kBf16 : Types::kFp32});
  }
}

ops::Update update_on(Workbench& on, ops::UpdateRule rule) {
  const Index size = on.rows * on.columns;
  return {.rule = rule,
          .weights = on.vector(size),
          .gradient = on.vector(size),
          .first = on.vector(size, 0, 1),
          .second = on.vector(size, 0, 1),
          .rate = 0.1F,
          .beta1 = 0.9F,
          .beta2 = 0.99F,
          .epsilon = 1e-6F,
          .decay = 0.01F,
          .working = on.type == DType::kFp32 ? Tensor() : on.random(1, size)};
}

void add_optimizer_checks(Checks& checks) {
  for (const Named<ops::UpdateRule>& rule : kOptimizers) {
    checks.push_back({std::string(rule.name), 1e-6,
                      [=](Workbench& on) {
                        const ops::Update op = update_on(on, rule.value);
                        const bool two_states = rule.value == ops::UpdateRule::kAdam ||
                                                rule.value == ops::UpdateRule::kAdamW;
                        return Trial{op,
                                     {op.weights, op.first, op.second, op.working},
                                     two_states ? 28.0 : 20.0};
                      },
                      rule.value == ops::UpdateRule::kAdamW ? Types::kBf16 : Types::kFp32});
  }
  checks.push_back({"adam without codec noise", 1e-6,
                    [](Workbench& on) {
                      ops::Update op = update_on(on, ops::UpdateRule::kAdam);
                      op.clip = {0, on.upload(std::vector<double>{100, 7}).data(), 0.8, 16};
                      op.denoises = true;
                      return Trial{op, {op.weights, op.first, op.second}, 28};
                    },
                    Types::kFp32});
  checks.push_back({"momentum direction", 0,
                    [](Workbench& on) {
                      const ops::MomentumDirection op{on.matrix(), on.matrix(), on.matrix(), 0.9F,
                                                      0.99F,       0.5F,        0.8F};
                      return Trial{op, {op.gradient, op.next_momentum}, 16};
                    },
                    Types::kFp32});
}

// Replicas stay equal only if every device decodes to the same bits, so nothing is tolerated.
void add_codec_checks(Checks& checks) {
  for (const Named<Codec>& codec : kCodecs) {
    const double wire_share = static_cast<double>(block_bytes(codec.value)) / kBlock;
    const auto encoder = [=](Workbench& on, int number) {
      return ops::Encode{codec.value, on.matrix(),
                         on.zeros(encoded_bytes(codec.value, on.rows * on.columns)), Key(number),
                         3};
    };
    checks.push_back({fmt::format("encode {}", codec.name), 0,
                      [=](Workbench& on) {
                        const ops::Encode op = encoder(on, 0);
                        const ops::DecodeSum decode{
                            op.codec, {}, {{{op.wire.data(), op.key}}}, 1, on.matrix(), 3};
                        return Trial{op, {decode.sum}, 4 + wire_share, nullptr, {decode}};
                      },
                      Types::kFp32});
    checks.push_back({fmt::format("add two {}", codec.name), 0,
                      [=](Workbench& on) {
                        const Tensor sum = on.matrix();
                        ops::DecodeSum op{codec.value, sum, {}, 2, sum, 3};
                        for (int term = 0; term < op.term_count; ++term) {
                          const ops::Encode encode = encoder(on, term);
                          on.stream().run(encode);
                          op.terms[term] = {encode.wire.data(), encode.key};
                        }
                        return Trial{op, {sum}, 8 + 2 * wire_share};
                      },
                      Types::kFp32});
  }
}

}  // namespace

Checks kernel_checks() {
  Checks checks;
  for (const auto add : {add_array_checks, add_product_checks, add_layer_checks, add_loss_checks,
                         add_optimizer_checks, add_row_checks, add_norm_checks, add_network_checks,
                         add_llama_checks, add_codec_checks}) {
    add(checks);
  }
  Checks all;
  for (const KernelCheck& check : checks) {
    all.push_back(check);
    if (check.types >= Types::kBf16)
      all.push_back(
          {check.name + " in bf16", check.tolerance, check.prepare, check.types, DType::kBf16});
    if (check.types == Types::kFp16)
      all.push_back(
          {check.name + " in fp16", check.tolerance, check.prepare, check.types, DType::kFp16});
  }
  return all;
}

}  // namespace lockstep::selftest
