// Images and attention. Their shapes follow from the workbench's, cut down where the work is cubic.
#include "ops/text.h"
#include "src/selftest/trials.h"

namespace lockstep::selftest {
namespace {

using Checks = std::vector<KernelCheck>;

struct Images {
  explicit Images(const Workbench& on)
      : samples(1 + on.rows % 10), filters(1 + (on.rows + on.columns) % 37) {
    const auto slide = [](Index side, Index size, Index stride) {
      return ops::Slide{side, ceil_div(side, stride), size, stride, (size - 1) / 2};
    };
    window = {slide(3 + on.rows % 7, 3, 1 + on.rows % 2),
              slide(4 + on.columns % 5, 2 + on.columns % 3, 1 + on.columns % 2),
              1 + on.columns % 35};
    in = samples * window.pixels_in() * window.channels;
    pixels = samples * window.pixels_out();
  }

  Index samples;
  Index filters;
  ops::Window window;
  Index in;
  Index pixels;  // Of the output.
};

void add_convolution_checks(Checks& checks) {
  using Kind = ops::Convolve::Kind;
  for (const Named<Kind>& kind :
       std::array<Named<Kind>, 3>{{{"convolve", Kind::kForward},
                                   {"convolve to input", Kind::kInputGradient},
                                   {"convolve to weights", Kind::kWeightGradient}}}) {
    checks.push_back(
        {std::string(kind.name), 1e-5, [=](Workbench& on) {
           const Images of(on);
           const std::array sizes{of.pixels * of.filters, of.in, of.window.patch() * of.filters};
           const bool forward = kind.value == Kind::kForward;
           const ops::Convolve op{kind.value,
                                  of.window,
                                  of.filters,
                                  of.samples,
                                  on.random(sizes[1]),
                                  on.random(sizes[2]),
                                  on.random(sizes[0]),
                                  on.random(sizes[static_cast<size_t>(kind.value)]),
                                  on.random(forward ? of.filters : 0),
                                  forward ? ops::Activation::kRelu : ops::Activation::kIdentity,
                                  on.rows % 2 == 0};
           return Trial{op, {op.out}};
         }});
  }
  checks.push_back({"convolve int8", 0, [](Workbench& on) {
                      const Images of(on);
                      std::vector<std::int8_t> weights(of.window.patch() * of.filters);
                      for (size_t i = 0; i < weights.size(); ++i)
                        weights[i] =
                            static_cast<std::int8_t>((static_cast<int>(Key(3).bits(i) % 5) - 2) *
                                                     ops::kLargestInt8Weight / 2);
                      const ops::Int8Convolve op{of.window,
                                                 {80, 120},
                                                 on.random(of.in),
                                                 on.upload(weights),
                                                 on.random(of.filters),
                                                 on.random(of.pixels * of.filters)};
                      return Trial{op, {op.out}};
                    }});
}

void add_window_checks(Checks& checks, bool backward) {
  const std::string way = backward ? " backward" : "";
  checks.push_back({"patches" + way, 0, [=](Workbench& on) {
                      const Images of(on);
                      const Range pixels{of.pixels / 3, of.pixels};
                      const Floats images = on.random(of.in);
                      const Floats patches = on.random(pixels.size() * of.window.patch());
                      const ops::Patches op{backward, of.window, pixels,
                                            backward ? patches : images,
                                            backward ? images : patches};
                      return Trial{op, {op.out}};
                    }});
  for (const bool largest : {true, false}) {
    checks.push_back({(largest ? "maxpool" : "avgpool") + way, 0, [=](Workbench& on) {
                        const Images of(on);
                        const Index out = of.pixels * of.window.channels;
                        ops::Pool op{false, of.window, on.random(of.in), on.random(out),
                                     on.random(largest ? out : 0)};
                        if (backward) {
                          on.stream().run(op);
                          op = {true, op.window, on.random(out), on.random(of.in), op.choices};
                        }
                        return Trial{op, {op.out, op.choices}};
                      }});
  }
  if (!backward) return;
  checks.push_back({"maxpool backward by windows", 0, [](Workbench& on) {
                      const Images of(on);
                      ops::Window window = of.window;
                      for (ops::Slide* slide : {&window.down, &window.across})
                        *slide = {slide->out * slide->size, slide->out, slide->size, slide->size};
                      const Index out = of.pixels * window.channels;
                      const ops::Pool forward{false, window, on.random(out * window.taps()),
                                              on.random(out), on.random(out)};
                      on.stream().run(forward);
                      const ops::Pool op{true, window, on.random(out),
                                         on.random(out * window.taps()), forward.choices};
                      return Trial{op, {op.out}};
                    }});
}

void add_sequence_checks(Checks& checks, bool backward) {
  const std::string way = backward ? " backward" : "";
  checks.push_back({"layernorm" + way, 1e-4, [=](Workbench& on) {
                      const ops::LayerNorm op{backward,
                                              on.matrix(),
                                              on.random(on.columns),
                                              on.random(on.columns),
                                              on.random(2 * on.rows),
                                              on.matrix(),
                                              0.01F};
                      return Trial{op, {op.out, op.moments}, backward ? 12.0 : 8.0};
                    }});
  checks.push_back({"attention weights" + way, 1e-4, [=](Workbench& on) {
                      const ops::AttentionWeights op{on.matrix(),
                                                     backward ? on.matrix() : Floats(),
                                                     {on.columns / 2, on.columns},
                                                     on.columns,
                                                     0.7F,
                                                     on.rows != 33};
                      return Trial{op, {op.scores, op.slopes}, backward ? 16.0 : 8.0};
                    }});
  checks.push_back({"attention" + way, 1e-4, [=](Workbench& on) {
                      // Some are longer than a tile, on a CPU and on a GPU.
                      ops::Attend op{.samples = 1 + on.rows % 3,
                                     .places = on.rows == 256 ? 259 : 1 + on.rows % 101,
                                     .heads = 1 + on.columns % 2,
                                     .causal = on.rows != 1000};
                      op.width = op.heads * (1 + on.columns % 19);
                      const Index size = op.samples * op.places * op.width;
                      op.qkv = on.random(3 * size);
                      op.slopes = on.random(backward ? size : 0);
                      op.out = on.random(backward ? 3 * size : size);
                      return Trial{op, {op.out}};
                    }});
}

}  // namespace

void add_network_checks(Checks& checks) {
  add_convolution_checks(checks);
  for (const bool backward : {false, true}) {
    add_window_checks(checks, backward);
    add_sequence_checks(checks, backward);
  }
}

}  // namespace lockstep::selftest
