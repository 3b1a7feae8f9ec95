#include "ops/lowering.h"

#include <cmath>

namespace lockstep::ops {

void lower(const Convolve& op, Floats workspace, const RunOp& run) {
  using Kind = Convolve::Kind;
  const Index patch = op.window.patch();
  const Index pixels = op.samples * op.window.pixels_out();
  const Index chunks = ceil_div(pixels, std::ssize(workspace) / patch);
  const auto multiply = [&](Matmul product) {
    product.precision = op.precision;
    run(product);
  };
  if (op.kind == Kind::kInputGradient) run(Zero{std::as_writable_bytes(op.out)});
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Range some = piece_of({0, pixels}, chunk, chunks);
    const Range outputs{some.begin * op.filters, some.end * op.filters};
    const Floats patches = workspace.first(some.size() * patch);
    if (op.kind == Kind::kInputGradient) {
      multiply({{slice(op.slopes, outputs)},
                {op.weights, true},
                patches,
                some.size(),
                patch,
                op.filters});
      run(Patches{true, op.window, some, patches, op.out});
      continue;
    }
    run(Patches{false, op.window, some, op.images, patches});
    if (op.kind == Kind::kForward) {
      multiply({{patches}, {op.weights}, slice(op.out, outputs), some.size(), op.filters, patch});
    } else {
      multiply({{patches, true},
                {slice(op.slopes, outputs)},
                op.out,
                patch,
                op.filters,
                some.size(),
                op.accumulate || chunk > 0});
    }
  }
  if (op.kind == Kind::kForward && (!op.bias.empty() || op.activation != Activation::kIdentity))
    run(Activate{op.activation, op.out, op.bias, op.out, op.filters});
}

namespace {

// A matrix in each of several samples.
template <class Span>
struct Stack {
  Span values;
  Index step;
  Index next;
};

}  // namespace

void lower(const Attend& op, Range samples, Index head, Index tile, Floats workspace,
           const RunOp& run) {
  enum Part { kQuery, kKey, kValue };
  const Index depth = op.width / op.heads;
  const auto of_head = [&]<class Span>(Span all, Index parts, Index part, Index place) {
    const Index step = parts * op.width;
    return Stack<Span>{
        all.subspan((samples.begin * op.places + place) * step + part * op.width + head * depth),
        step, op.places * step};
  };
  const auto multiply = [&](auto left, auto right, Stack<Floats> out, Matmul product) {
    product.left.values = left.values;
    product.right.values = right.values;
    product.out = out.values;
    product.precision = op.precision == Precision::kFp32 ? Precision::kFp32 : Precision::kTf32;
    product.steps = {left.step, right.step, out.step};
    product.count = samples.size();
    product.next = {left.next, right.next, out.next};
    run(product);
  };
  const auto keys = of_head(op.qkv, 3, kKey, 0);
  const auto values = of_head(op.qkv, 3, kValue, 0);
  // The last tile sees every key, so it goes first and the others add to its gradients.
  for (Index begin = (op.places - 1) / tile * tile; begin >= 0; begin -= tile) {
    const Range places{begin, std::min(begin + tile, op.places)};
    const Index rows = places.size();
    const Index seen = op.causal ? places.end : op.places;
    const auto half = [&](Index which) {
      const Index start = which * attention_workspace(op, samples.size(), tile) / 2;
      return Stack<Floats>{workspace.subspan(start, samples.size() * rows * seen), seen,
                           rows * seen};
    };
    const Matmul compare{{}, {.transposed = true}, {}, rows, seen, depth};
    const Matmul mix{{}, {}, {}, rows, depth, seen};
    const Matmul spread{{.transposed = true}, {}, {}, seen, depth, rows, places.end < op.places};
    const auto queries = of_head(op.qkv, 3, kQuery, begin);
    AttentionWeights weigh{
        half(0).values, {}, places, seen, 1 / std::sqrt(static_cast<float>(depth)), op.causal};
    multiply(queries, keys, half(0), compare);
    if (op.slopes.empty()) {
      run(weigh);
      multiply(half(0), values, of_head(op.out, 1, 0, begin), mix);
      continue;
    }
    const auto slopes = of_head(op.slopes, 1, 0, begin);
    multiply(slopes, values, half(1), compare);
    weigh.slopes = half(1).values;
    run(weigh);
    multiply(half(1), keys, of_head(op.out, 3, kQuery, begin), mix);
    multiply(half(1), queries, of_head(op.out, 3, kKey, 0), spread);
    multiply(half(0), slopes, of_head(op.out, 3, kValue, 0), spread);
  }
}

}  // namespace lockstep::ops
