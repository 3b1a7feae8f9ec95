#include "src/selftest/trials.h"

#include "collectives/method.h"
#include "src/model/model.h"
#include "src/training/optimizer.h"

namespace lockstep::selftest {
namespace {

using Checks = std::vector<KernelCheck>;

void add_array_checks(Checks& checks) {
  checks.push_back(
      {"copy", 0, [](Workbench& on) {
         const Floats to = on.matrix();
         return Trial{ops::Copy{std::as_bytes(on.matrix()), std::as_writable_bytes(to)}, {to}, 8};
       }});
  checks.push_back({"zero", 0, [](Workbench& on) {
                      const Floats values = on.matrix();
                      return Trial{ops::Zero{std::as_writable_bytes(values)}, {values}, 4};
                    }});
  checks.push_back(
      {"sum of squares", 1e-5, [](Workbench& on) {
         auto* total = reinterpret_cast<double*>(on.zeros(sizeof(double)).data());
         return Trial{ops::AddUp{ops::Summand::kSquare, on.matrix(), total}, {}, 4, total};
       }});
  checks.push_back({"add", 0, [](Workbench& on) {
                      const ops::Add op{on.matrix(), on.matrix(), on.matrix()};
                      return Trial{op, {op.out}, 12};
                    }});
  using Term = ops::ColumnSums::Term;
  for (const Term term :
       {Term::kValue, Term::kSquaredDeviation, Term::kTimesNormal, Term::kTimesRowNormal}) {
    checks.push_back(
        {"column sums " + std::to_string(static_cast<int>(term) + 1), 1e-4, [=](Workbench& on) {
           const ops::ColumnSums op{on.matrix(0, 1),
                                    on.random(on.columns),
                                    true,
                                    term,
                                    on.random(2 * (on.rows + on.columns), 0, 1),
                                    on.matrix(1, 2),
                                    0.5F};
           return Trial{op, {op.sums}, term < Term::kTimesNormal ? 4.0 : 8.0};
         }});
  }
}

void add_product_checks(Checks& checks) {
  for (const auto& [name, precision] : kPrecisions) {
    const double tolerance = precision == ops::Precision::kTf32 ? 4e-3 : 1e-4;
    checks.push_back(
        {fmt::format("product {}", name), tolerance, [chosen = precision](Workbench& on) {
           constexpr Index kDepth = 33;
           const bool flipped = on.rows % 2 == 1;
           const ops::Matmul op{{on.random(on.rows * kDepth), flipped},
                                {on.random(kDepth * on.columns), on.rows > on.columns},
                                on.matrix(),
                                on.rows,
                                on.columns,
                                kDepth,
                                !flipped,
                                chosen};
           return Trial{op, {op.out}};
         }});
  }
}

void add_layer_checks(Checks& checks) {
  using ops::Activation;
  for (const Named<Activation>& activation :
       std::array<Named<Activation>, 5>{{{"relu", Activation::kRelu},
                                         {"tanh", Activation::kTanh},
                                         {"sigmoid", Activation::kSigmoid},
                                         {"gelu", Activation::kGelu},
                                         {"gelu(approx)", Activation::kGeluTanh}}}) {
    checks.push_back({fmt::format("bias and {}", activation.name), 1e-5, [=](Workbench& on) {
                        const ops::Activate op{activation.value, on.matrix(), on.random(on.columns),
                                               on.matrix(), on.columns};
                        return Trial{op, {op.out}, 8};
                      }});
    checks.push_back(
        {fmt::format("{} backward", activation.name), 1e-5, [=](Workbench& on) {
           const ops::ActivateBackward op{activation.value, on.matrix(-1, 1), on.matrix()};
           return Trial{op, {op.gradient}, 12};
         }});
  }
  checks.push_back({"dropout", 0, [](Workbench& on) {
                      const ops::Dropout op{on.matrix(), on.matrix(), on.columns, 0.3F, Key(1), 5};
                      return Trial{op, {op.out}, 8};
                    }});
}

void add_loss_checks(Checks& checks) {
  const auto rows_on = [](Workbench& on) {
    return ops::LossRows{on.matrix(),        on.columns,  on.random(on.rows),
                         on.random(on.rows), on.matrix(), 0.5F};
  };
  checks.push_back(
      {"softmax loss", 1e-4, [=](Workbench& on) {
         const ops::LossRows rows = rows_on(on);
         const ops::SoftmaxLoss op{rows, on.indices(on.rows, on.columns),
                                   on.rows % 2 == 0 ? 0.1F : 0, on.random(on.rows)};
         return Trial{op, {rows.losses, rows.scores, rows.gradient, op.in_top_five}, 8};
       }});
  for (const Named<ops::Distance>& distance :
       std::array<Named<ops::Distance>, 3>{{{"mse", ops::Distance::kSquared},
                                            {"mae", ops::Distance::kAbsolute},
                                            {"logistic", ops::Distance::kLogistic}}}) {
    checks.push_back(
        {fmt::format("{} loss", distance.name), 1e-4, [=](Workbench& on) {
           const ops::LossRows rows = rows_on(on);
           const ops::DistanceLoss op{distance.value, rows, on.matrix(0, 1), on.random(on.rows),
                                      on.random(on.columns)};
           return Trial{op, {rows.losses, rows.scores, rows.gradient, op.absolute_errors}, 12};
         }});
  }
}

void add_optimizer_checks(Checks& checks) {
  for (const Named<ops::UpdateRule>& rule : kOptimizers) {
    checks.push_back(
        {std::string(rule.name), 1e-6, [=](Workbench& on) {
           const ops::Update op{rule.value,      on.matrix(), on.matrix(), on.matrix(0, 1),
                                on.matrix(0, 1), 0.1F,        0.9F,        0.99F,
                                1e-6F,           0.01F};
           const bool two_states =
               rule.value == ops::UpdateRule::kAdam || rule.value == ops::UpdateRule::kAdamW;
           return Trial{op, {op.weights, op.first, op.second}, two_states ? 28.0 : 20.0};
         }});
  }
  checks.push_back({"adam without codec noise", 1e-6, [](Workbench& on) {
                      ops::Update op{ops::UpdateRule::kAdam,
                                     on.matrix(),
                                     on.matrix(),
                                     on.matrix(0, 1),
                                     on.matrix(0, 1),
                                     0.1F,
                                     0.9F,
                                     0.99F,
                                     1e-6F};
                      op.clip = {0, on.upload(std::vector<double>{100, 7}).data(), 0.8, 16};
                      op.denoises = true;
                      return Trial{op, {op.weights, op.first, op.second}, 28};
                    }});
  checks.push_back({"ballot", 0, [](Workbench& on) {
                      const ops::Ballot op{on.matrix(), on.matrix(), on.matrix(), 0.9F,
                                           0.99F,       0.5F,        0.8F};
                      return Trial{op, {op.gradient, op.next_momentum}, 16};
                    }});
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
    checks.push_back({fmt::format("encode {}", codec.name), 0, [=](Workbench& on) {
                        const ops::Encode op = encoder(on, 0);
                        const ops::DecodeSum decode{
                            op.codec, {}, {{{op.wire.data(), op.key}}}, 1, on.matrix(), 3};
                        return Trial{op, {decode.sum}, 4 + wire_share, nullptr, {decode}};
                      }});
    checks.push_back({fmt::format("add two {}", codec.name), 0, [=](Workbench& on) {
                        const Floats sum = on.matrix();
                        ops::DecodeSum op{codec.value, sum, {}, 2, sum, 3};
                        for (int term = 0; term < op.term_count; ++term) {
                          const ops::Encode encode = encoder(on, term);
                          on.stream().run(encode);
                          op.terms[term] = {encode.wire.data(), encode.key};
                        }
                        return Trial{op, {sum}, 8 + 2 * wire_share};
                      }});
  }
}

}  // namespace

Workbench::Workbench(Device& device, Index matrix_rows, Index matrix_columns)
    : rows(matrix_rows), columns(matrix_columns), device_(device), stream_(device.make_stream()) {}

Bytes Workbench::zeros(Index bytes) {
  const Bytes array = arrays_.emplace_back(device_, bytes).span();
  stream_->zero(array);
  return array;
}

// Longer arrays repeat a stretch of prime length: making them would take longer than the checks.
Floats Workbench::random(Index count, float low, float high) {
  constexpr Index kStretch = 300007;
  const Key key = Key(1).with(std::ssize(arrays_));
  std::vector<float> values(std::min(count, kStretch));
  for (size_t i = 0; i < values.size(); ++i) values[i] = low + (high - low) * key.uniform(i);
  const Floats stretch = upload(values);
  if (count <= kStretch) return stretch;
  const Floats array(reinterpret_cast<float*>(zeros(count * sizeof(float)).data()), count);
  for (Index begin = 0; begin < count; begin += kStretch) {
    stream_->copy(stretch.first(std::min(kStretch, count - begin)), array.subspan(begin));
  }
  return array;
}

ConstIndices Workbench::indices(Index count, Index limit) {
  std::vector<Index> values(count);
  for (Index i = 0; i < count; ++i) values[i] = static_cast<Index>(Key(2).bits(i) % limit);
  return upload(values);
}

ConstIndices Workbench::multiples(Index count, Index step) {
  std::vector<Index> values(count);
  for (Index i = 0; i < count; ++i) values[i] = i * step;
  return upload(values);
}

std::vector<KernelCheck> kernel_checks() {
  Checks checks;
  for (const auto add :
       {add_array_checks, add_product_checks, add_layer_checks, add_loss_checks,
        add_optimizer_checks, add_row_checks, add_network_checks, add_codec_checks}) {
    add(checks);
  }
  return checks;
}

}  // namespace lockstep::selftest
