// Images and sequences. Their shapes follow from the workbench's, cut down where the work is cubic.
#include "ops/base/text.h"
#include "src/diagnose/selftest/trials.h"

namespace lockstep::selftest {
namespace {

struct Images {
  explicit Images(const Workbench& on)
      : samples(1 + on.rows % 10), filters(1 + (on.rows + on.columns) % 37) {
    const auto slide = [](Index side, Index size, Index stride) {
      return ops::Slide{side, ceil_div(side, stride), size, stride, (size - 1) / 2};
    };
    window = {slide(3 + on.rows % 7, 3, 1 + on.rows % 2),
              slide(4 + on.columns % 5, 2 + on.columns % 3, 1 + on.columns % 2),
              1 + on.columns % 35};
    pixels = samples * window.pixels_out();
  }

  Tensor inputs(Workbench& on) const {
    return on.random(samples * window.pixels_in(), window.channels);
  }
  Tensor pooled(Workbench& on) const { return on.random(pixels, window.channels); }

  Index samples;
  Index filters;
  ops::Window window;
  Index pixels;  // Of the output.
};

void add_convolution_checks(Checks& checks) {
  using Kind = ops::Convolve::Kind;
  for (const Named<Kind>& kind :
       std::array<Named<Kind>, 3>{{{"convolve", Kind::kForward},
                                   {"convolve to input", Kind::kInputGradient},
                                   {"convolve to weights", Kind::kWeightGradient}}}) {
    checks.push_back({std::string(kind.name), 1e-5,
                      [=](Workbench& on) {
                        const Images of(on);
                        ops::Convolve op{kind.value, of.window, of.inputs(on),
                                         on.random(of.window.patch(), of.filters),
                                         on.random(of.pixels, of.filters)};
                        if (kind.value == Kind::kForward) {
                          op.out = on.random(of.pixels, of.filters);
                          if (on.rows % 2 == 0)
                            op.epilogue = {on.vector(of.filters), ops::Activation::kRelu};
                        } else {
                          op.out = kind.value == Kind::kInputGradient
                                       ? of.inputs(on)
                                       : on.floats(of.window.patch(), of.filters);
                          op.accumulate = on.rows % 2 == 0;
                        }
                        return Trial{op, {op.out}};
                      },
                      Types::kFp16});
  }
  checks.push_back({"convolve int8", 0,
                    [](Workbench& on) {
                      const Images of(on);
                      std::vector<std::int8_t> weights(of.window.patch() * of.filters);
                      for (size_t i = 0; i < weights.size(); ++i)
                        weights[i] =
                            static_cast<std::int8_t>((static_cast<int>(Key(3).bits(i) % 5) - 2) *
                                                     ops::kLargestInt8Weight / 2);
                      const ops::Int8Convolve op{of.window,
                                                 {80, 120},
                                                 of.inputs(on),
                                                 on.upload(weights),
                                                 on.vector(of.filters),
                                                 on.random(of.pixels, of.filters)};
                      return Trial{op, {op.out}};
                    },
                    Types::kFp32});
}

void add_byte_checks(Checks& checks) {
  checks.push_back(
      {"scale bytes", 0,
       [](Workbench& on) {
         std::vector<std::uint8_t> bytes(on.rows * on.columns);
         for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = Key(4).bits(i) % 256;
         const ops::ScaleBytes op{on.upload(bytes), on.floats(2, on.rows % 4), on.matrix()};
         return Trial{op, {op.out}, 5};
       },
       Types::kFp32});
}

void add_window_checks(Checks& checks, bool backward) {
  const std::string way = backward ? " backward" : "";
  checks.push_back({"patches" + way, 0, [=](Workbench& on) {
                      const Images of(on);
                      const Range pixels{of.pixels / 3, of.pixels};
                      const Tensor images = of.inputs(on);
                      const Tensor patches = on.random(pixels.size(), of.window.patch());
                      const ops::Patches op{backward, of.window, pixels,
                                            backward ? patches : images,
                                            backward ? images : patches};
                      return Trial{op, {op.out}};
                    }});
  for (const bool largest : {true, false}) {
    checks.push_back({(largest ? "maxpool" : "avgpool") + way, 0, [=](Workbench& on) {
                        const Images of(on);
                        ops::Pool op{false,
                                     of.window,
                                     of.inputs(on),
                                     of.pooled(on),
                                     largest ? of.pooled(on) : Tensor(),
                                     {on.vector(of.window.channels), ops::Activation::kRelu}};
                        if (backward) {
                          on.stream().run(op);
                          op = {true, op.window, of.pooled(on), of.inputs(on), op.choices};
                        }
                        return Trial{op, {op.out, op.choices}};
                      }});
  }
  if (!backward) return;
  checks.push_back(
      {"maxpool backward by windows", 0,
       [](Workbench& on) {
         Images of(on);
         for (ops::Slide* slide : {&of.window.down, &of.window.across})
           *slide = {slide->out * slide->size, slide->out, slide->size, slide->size};
         const ops::Pool forward{false, of.window, of.inputs(on), of.pooled(on), of.pooled(on)};
         on.stream().run(forward);
         const ops::Pool op{true, of.window, of.pooled(on), of.inputs(on), forward.choices};
         return Trial{op, {op.out}};
       },
       Types::kFp32});
}

void add_attention_checks(Checks& checks, bool backward) {
  const std::string way = backward ? " backward" : "";
  checks.push_back(
      {"attention softmax" + way, 1e-4, [=](Workbench& on) {
         const ops::AttentionSoftmax op{on.float_matrix(),
                                        on.matrix(),
                                        on.vector(on.rows, 2, 3),
                                        backward ? on.float_matrix() : Tensor(),
                                        backward ? on.matrix() : Tensor(),
                                        on.columns / 2,
                                        0.7F,
                                        on.rows != 33};
         return Trial{op, {op.weights, op.log_sum_exp, op.grad_scores}, backward ? 16.0 : 8.0};
       }});
  checks.push_back({"attention" + way, 1e-4,
                    [=](Workbench& on) {
                      // Some are longer than a tile, on a CPU and on a GPU.
                      ops::Attention op{.seq_len = on.rows == 256 ? 259 : 1 + on.rows % 101,
                                        .kv_heads = 1 + on.columns % 2,
                                        .causal = on.rows != 1000};
                      op.heads = op.kv_heads * (1 + on.rows % 2);
                      const Index samples = 1 + on.rows % 3;
                      const Index rows = samples * op.seq_len;
                      const Index head_size = 1 + on.columns % 19;
                      op.qkv = on.random(rows, (op.heads + 2 * op.kv_heads) * head_size);
                      op.log_sum_exp = on.floats(samples, op.heads * op.seq_len);
                      op.out = on.random(rows, op.heads * head_size);
                      if (backward) {
                        on.stream().run(op);
                        op.grad_output = on.random(rows, op.out.columns);
                        op.out = on.random(rows, op.qkv.columns);
                      }
                      return Trial{op, {op.out, op.log_sum_exp}};
                    },
                    Types::kFp16});
}

void add_lstm_checks(Checks& checks) {
  const auto gates = [](Workbench& on) { return on.random(on.rows, 4 * on.columns, 0, 1); };
  checks.push_back({"lstm step", 1e-5, [=](Workbench& on) {
                      const ops::LstmCell op{gates(on),         on.vector(4 * on.columns),
                                             gates(on),         on.float_matrix(),
                                             on.float_matrix(), on.matrix(),
                                             on.matrix()};
                      return Trial{op, {op.gates, op.cell, op.hidden, op.output}, 64};
                    }});
  checks.push_back({"lstm step backward", 1e-5, [=](Workbench& on) {
                      const ops::LstmCellBackward op{gates(on),         gates(on),
                                                     on.float_matrix(), on.float_matrix(),
                                                     on.float_matrix(), on.float_matrix(),
                                                     on.matrix()};
                      return Trial{op, {op.gates, op.grad_from_input, op.grad_cell}, 72};
                    }});
}

}  // namespace

void add_network_checks(Checks& checks) {
  add_convolution_checks(checks);
  add_byte_checks(checks);
  for (const bool backward : {false, true}) {
    add_window_checks(checks, backward);
    add_attention_checks(checks, backward);
  }
  add_lstm_checks(checks);
}

}  // namespace lockstep::selftest
