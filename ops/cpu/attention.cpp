#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"
#include "ops/lowering.h"

namespace lockstep::ops::cpu {

// A task is one key/value head of one sample, whose scores never leave the cache.
void run(ThreadPool& pool, const Attention& op) {
  const AttentionTiling tiling{.queries = 48};
  pool.for_each_with_chore(op.samples() * op.kv_heads, [&](Index task) {
    thread_local Scratch room;
    ThreadPool alone(1);
    const Index sample = task / op.kv_heads;
    lower(op, {sample, sample + 1}, task % op.kv_heads, tiling,
          room.take<std::byte>(workspace_bytes(op, tiling)), [&](const Op& part) {
            if (const auto* product = std::get_if<Matmul>(&part)) return run(alone, *product);
            if (const auto* copy = std::get_if<Pointwise>(&part)) return run(alone, *copy);
            run(alone, std::get<AttentionSoftmax>(part));
          });
  });
}

}  // namespace lockstep::ops::cpu
