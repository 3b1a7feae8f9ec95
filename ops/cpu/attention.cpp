#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"
#include "ops/lowering.h"

namespace lockstep::ops::cpu {

// A task is one head of one sample, whose scores never leave the cache.
void run(ThreadPool& pool, const Attend& op) {
  constexpr Index kTile = 48;
  pool.for_each_with_chore(op.samples * op.heads, [&](Index task) {
    thread_local Scratch scores;
    ThreadPool alone(1);
    const Index sample = task / op.heads;
    lower(op, {sample, sample + 1}, task % op.heads, kTile,
          scores.take(attention_workspace(op, 1, kTile)), [&](const Op& part) {
            if (const auto* product = std::get_if<Matmul>(&part)) return run(alone, *product);
            run(alone, std::get<AttentionWeights>(part));
          });
  });
}

}  // namespace lockstep::ops::cpu
