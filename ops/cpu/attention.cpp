#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"
#include "ops/lowering.h"

namespace lockstep::ops::cpu {

// A task is one key/value head of one sample, whose scores never leave the cache.
void run(ThreadPool& pool, const Attention& op) {
  // Small tiles skip more of the masked keys, and large ones multiply more efficiently.
  AttentionTiling tiling{.queries = op.seq_len < 384 ? 48 : 96};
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
