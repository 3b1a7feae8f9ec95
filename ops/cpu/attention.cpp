#include "ops/cpu/packed_kernels.h"
#include "ops/lowering.h"

namespace lockstep::ops::cpu {
namespace {

bool is_packed(const Attention& op) {
  return packed_kernels() != nullptr && multiplied_as(op.qkv.type) == DType::kFp32;
}

// Small tiles skip more of the masked keys, and large ones pack the keys less often.
Index queries_in_tile(const Attention& op) { return op.seq_len < 384 || is_packed(op) ? 48 : 96; }

}  // namespace

Index scratch_bytes(const Attention& op, int threads) {
  const Index tile = queries_in_tile(op);
  return threads * (is_packed(op) ? packed_attention_bytes(op, tile)
                                  : workspace_bytes(op, {tile, 1, DType::kFp32}));
}

// A task is one key/value head of one sample, whose scores never leave the cache.
void run(ThreadPool& pool, const Attention& op) {
  AttentionTiling tiling{.queries = queries_in_tile(op)};
  if (op.qkv.is_16_bit()) tiling.gathered_type = multiplied_as(op.qkv.type);
  pool.for_each_with_progress(op.samples() * op.kv_heads, [&](Index task) {
    thread_local Scratch scratch;
    const Index sample = task / op.kv_heads;
    if (is_packed(op))
      return attend_packed(op, tiling.queries, sample, task % op.kv_heads,
                           scratch.take<std::byte>(scratch_bytes(op, 1)));
    ThreadPool alone(1);
    lower(op, {sample, sample + 1}, task % op.kv_heads, tiling,
          scratch.take<std::byte>(workspace_bytes(op, tiling)),
          [&](const Op& part) { run_part(alone, part); });
  });
}

}  // namespace lockstep::ops::cpu
