#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"
#include "ops/lowering.h"

namespace lockstep::ops::cpu {
namespace {

// Small tiles skip more of the masked keys, and large ones multiply more efficiently.
Index queries_in_tile(const Attention& op) { return op.seq_len < 384 ? 48 : 96; }

}  // namespace

Index scratch_bytes(const Attention& op, int threads) {
  return threads * workspace_bytes(op, {queries_in_tile(op), 1, DType::kFp32});
}

// A task is one key/value head of one sample, whose scores never leave the cache.
void run(ThreadPool& pool, const Attention& op) {
  AttentionTiling tiling{.queries = queries_in_tile(op)};
  if (op.qkv.is_16_bit()) tiling.gathered_type = multiplied_as(op.qkv.type);
  pool.for_each_with_progress(op.samples() * op.kv_heads, [&](Index task) {
    thread_local Scratch room;
    ThreadPool alone(1);
    const Index sample = task / op.kv_heads;
    lower(op, {sample, sample + 1}, task % op.kv_heads, tiling,
          room.take<std::byte>(workspace_bytes(op, tiling)),
          [&](const Op& part) { run_part(alone, part); });
  });
}

}  // namespace lockstep::ops::cpu
