// The layers of Llama, and the ops that generate text.
#include "src/diagnose/selftest/trials.h"

namespace lockstep::selftest {
namespace {

void add_rms_norm_checks(Checks& checks) {
  checks.push_back({"rmsnorm", 1e-4, [](Workbench& on) {
                      const ops::LayerNorm op{.in = on.matrix(0, 2),
                                              .gain = on.vector(on.columns),
                                              .moments = on.floats(on.rows, 2),
                                              .out = on.matrix(),
                                              .epsilon = 0.01F,
                                              .centers = false};
                      return Trial{op, {op.out, op.moments}, 8};
                    }});
  checks.push_back({"rmsnorm backward", 1e-4, [](Workbench& on) {
                      const ops::LayerNormBackward op{
                          on.matrix(), on.vector(on.columns), on.floats(on.rows, 2),
                          on.matrix(), on.matrix(),           false,
                          false};
                      return Trial{op, {op.grad_input}, 12};
                    }});
}

void add_swiglu_checks(Checks& checks) {
  const auto doubled = [](Workbench& on) { return on.random(on.rows, 2 * on.columns); };
  checks.push_back({"swiglu", 1e-5, [=](Workbench& on) {
                      const ops::SwiGlu op{doubled(on), on.matrix(), on.columns % 2 == 1};
                      return Trial{op, {op.out}, 12};
                    }});
  checks.push_back(
      {"swiglu backward", 1e-5, [=](Workbench& on) {
         const ops::SwiGluBackward op{doubled(on), on.matrix(), doubled(on), on.columns % 2 == 1};
         return Trial{op, {op.grad_input}, 20};
       }});
}

// The last head stands for the values, which must stay as they are.
Trial rotary(Workbench& on) {
  const Index head_size = 2 + on.columns % 41 * 2;
  const Index heads = 1 + on.rows % 3;
  const Tensor qkv = on.random(on.rows, (heads + 1) * head_size);
  const ops::Rotary op{qkv.column_range({0, heads * head_size}),
                       on.floats(1 + on.rows % 7, head_size, -1, 1), on.rows % 2 == 0};
  return {op, {qkv}};
}

Trial cached_attention(Workbench& on) {
  const Index head_size = 1 + on.rows % 19;
  const Index kv_heads = 1 + on.columns % 2;
  const Index heads = kv_heads * (1 + on.rows % 2);
  const Index queries = 1 + on.rows % 3;
  const Index length = queries + on.columns % 1111;
  const ops::CachedAttention op{
      on.random(queries, heads * head_size),
      on.random(2 * kv_heads * head_size, length + 5).column_range({0, length}),
      on.floats(queries * heads, length),
      on.random(queries, heads * head_size),
      head_size,
      on.rows % 2 * 9};
  return {op, {op.out}};
}

// Half of the shapes have weights that bf16 holds exactly, which a CPU then packs so.
Trial decoding_product(Workbench& on) {
  constexpr Index kDepth = 37;
  const Index rows = 1 + on.rows % 7;
  const bool transposed = on.rows > on.columns;
  const Tensor weights = transposed ? on.random(on.columns, kDepth) : on.random(kDepth, on.columns);
  if (on.columns % 2 == 0) {
    const Tensor narrow(on.zeros(2 * weights.size()).data(), DType::kBf16, weights.rows,
                        weights.columns);
    on.stream().run(ops::cast(weights, narrow));
    on.stream().run(ops::cast(narrow, weights));
  }
  const ops::Matmul op{.left = {on.random(rows, kDepth)},
                       .right = {weights, transposed, 1, true},
                       .out = on.random(rows, on.columns),
                       .epilogue = {on.vector(on.columns)}};
  return {op, {op.out}};
}

}  // namespace

void add_llama_checks(Checks& checks) {
  add_rms_norm_checks(checks);
  add_swiglu_checks(checks);
  checks.push_back({"rotary positions", 1e-6, rotary});
  checks.push_back({"append to cache", 0, [](Workbench& on) {
                      const Index features = 1 + on.columns % 97;
                      const Index positions = 1 + on.rows % 5;
                      const Tensor cache = on.random(features, positions + 9);
                      return Trial{ops::AppendToCache{on.random(positions, features),
                                                      cache.column_range({4, 4 + positions})},
                                   {cache}};
                    }});
  checks.push_back({"cached attention", 1e-4, cached_attention});
  checks.push_back({"product for decoding", 1e-4, decoding_product});
}

}  // namespace lockstep::selftest
