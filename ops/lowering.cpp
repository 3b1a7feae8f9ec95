#include "ops/lowering.h"

#include <cmath>

#include "ops/workspace.h"

namespace lockstep::ops {

void lower(const Convolve& op, Bytes workspace, const RunOp& run) {
  using Kind = Convolve::Kind;
  const Index patch = op.window.patch();
  const Index pixels = op.samples() * op.window.pixels_out();
  // The gradients of overlapping patches are yet to be summed, so they stay fp32.
  const DType type = op.kind == Kind::kInputGradient ? DType::kFp32 : op.type();
  const Index chunks = ceil_div(pixels, std::ssize(workspace) / (patch * element_bytes(type)));
  const auto multiply = [&](Matmul product) {
    product.tf32 = op.tf32;
    run(product);
  };
  if (op.kind == Kind::kInputGradient && !op.accumulate) run(Zero{op.out.bytes()});
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Range some = piece_of({0, pixels}, chunk, chunks);
    const Tensor patches(workspace.data(), type, some.size(), patch);
    if (op.kind == Kind::kInputGradient) {
      multiply({{op.grad_output.row_range(some)}, {op.weights, true}, patches});
      run(Patches{true, op.window, some, patches, op.out});
      continue;
    }
    run(Patches{false, op.window, some, op.images, patches});
    if (op.kind == Kind::kForward) {
      multiply({{patches},
                {op.weights},
                op.out.row_range(some),
                false,
                op.epilogue.block(some, {0, op.filters()})});
    } else {
      multiply(
          {{patches, true}, {op.grad_output.row_range(some)}, op.out, op.accumulate || chunk > 0});
    }
  }
}

namespace {

// The matrices of a workspace, each with room for the largest tile.
struct AttentionWorkspace {
  AttentionWorkspace(const Attention& op, const AttentionTiling& tiling, Bytes memory = {})
      : scratch(memory) {
    const auto take = [&](DType element, Index rows, Index columns) {
      return scratch.matrix(element, tiling.samples * rows, columns);
    };
    const DType type = tiling.gathered_type.value_or(op.qkv.type);
    const Index tile = std::min(tiling.queries, op.seq_len);
    const auto narrowed = [&](const Tensor& wide) {
      return type != DType::kFp32 ? take(type, tile, op.seq_len) : wide;
    };
    scores = take(DType::kFp32, tile, op.seq_len);
    weights = narrowed(scores);
    if (tiling.gathered_type) {
      for (Tensor* head : {&queries, &keys, &values, &grad_output})
        *head = take(type, op.seq_len, op.head_size());
    }
    if (!op.backward()) return;
    grad_weights = take(DType::kFp32, tile, op.seq_len);
    grad_scores = narrowed(grad_weights);
    grad_keys = take(DType::kFp32, op.seq_len, op.head_size());
    grad_values = take(DType::kFp32, op.seq_len, op.head_size());
  }

  Workspace scratch;
  Tensor scores;
  Tensor weights;
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor grad_output;
  Tensor grad_weights;
  Tensor grad_scores;
  Tensor grad_keys;
  Tensor grad_values;
};

// The same rows of each of several samples, whose matrices lie one below the other.
template <class Matrix>
struct Batched {
  Batched(const Matrix& all, Index samples, Range rows)
      : first(all.row_range(rows)), next(all.rows / samples * all.stride) {}

  Matrix first;
  Index next;
};

class AttentionLowering {
 public:
  AttentionLowering(const Attention& op, Range samples, const AttentionWorkspace& scratch,
                    const RunOp& run)
      : op_(op), samples_(samples), scratch_(scratch), run_(run) {}

  void attend(Index kv_head, Index tile) {
    const Index key_head = op_.heads + kv_head;
    const Index value_head = key_head + op_.kv_heads;
    keys_ = gathered(head_of(op_.qkv, key_head), scratch_.keys);
    values_ = gathered(head_of(op_.qkv, value_head), scratch_.values);
    const Range group = piece_of({0, op_.heads}, kv_head, op_.kv_heads);
    for (Index head = group.begin; head < group.end; ++head) {
      queries_ = gathered(head_of(op_.qkv, head), scratch_.queries);
      if (op_.backward())
        grad_output_ = gathered(head_of(op_.grad_output, head), scratch_.grad_output);
      // The last tile sees every key, so it goes first and the others add to its gradients.
      for (Index begin = (op_.seq_len - 1) / tile * tile; begin >= 0; begin -= tile) {
        const Range queries{begin, std::min(begin + tile, op_.seq_len)};
        attend_tile(head, queries, head > group.begin || queries.end < op_.seq_len);
      }
    }
    if (!op_.backward()) return;
    run_(cast(in_use(scratch_.grad_keys), head_of(op_.out, key_head)));
    run_(cast(in_use(scratch_.grad_values), head_of(op_.out, value_head)));
  }

 private:
  using Input = Batched<ConstTensor>;
  using Output = Batched<Tensor>;

  template <class Matrix>
  Matrix head_of(const Matrix& all, Index head) const {
    return all.block({samples_.begin * op_.seq_len, samples_.end * op_.seq_len},
                     {head * op_.head_size(), (head + 1) * op_.head_size()});
  }
  Tensor in_use(const Tensor& scratch) const {
    return scratch.row_range({0, samples_.size() * op_.seq_len});
  }
  ConstTensor gathered(const ConstTensor& head, const Tensor& scratch) const {
    if (scratch.empty()) return head;
    run_(cast(head, in_use(scratch)));
    return in_use(scratch);
  }

  void multiply(const Input& left, bool flip_left, const Input& right, bool flip_right,
                const Output& out, bool accumulate = false) const {
    run_(Matmul{.left = {left.first, flip_left},
                .right = {right.first, flip_right},
                .out = out.first,
                .accumulate = accumulate,
                .tf32 = op_.tf32,
                .batch = samples_.size(),
                .next = {left.next, right.next, out.next}});
  }

  void attend_tile(Index head, Range queries, bool accumulate) const {
    const Index count = samples_.size();
    const Range seen{0, op_.causal ? queries.end : op_.seq_len};
    const Range tile{0, queries.size()};
    const auto of_tile = [&](const Tensor& scratch) {
      return scratch.empty() ? scratch
                             : Tensor(scratch.data, scratch.type, count * tile.size(), seen.size());
    };
    const AttentionSoftmax softmax{
        of_tile(scratch_.scores),
        of_tile(scratch_.weights),
        op_.log_sum_exp.block(
            samples_, {head * op_.seq_len + queries.begin, head * op_.seq_len + queries.end}),
        of_tile(scratch_.grad_weights),
        of_tile(scratch_.grad_scores),
        queries.begin,
        1 / std::sqrt(static_cast<float>(op_.head_size())),
        op_.causal,
        op_.window};
    const Input q(queries_, count, queries);
    const Input k(keys_, count, seen);
    const Input v(values_, count, seen);
    const Input weights(softmax.weights, count, tile);
    const Output out(head_of(op_.out, head), count, queries);
    multiply(q, false, k, true, {softmax.scores, count, tile});
    if (!op_.backward()) {
      run_(softmax);
      return multiply(weights, false, v, false, out);
    }
    const Input grad_output(grad_output_, count, queries);
    const Input grad_scores(softmax.grad_scores, count, tile);
    multiply(grad_output, false, v, true, {of_tile(scratch_.grad_weights), count, tile});
    run_(softmax);
    multiply(grad_scores, false, k, false, out);
    multiply(grad_scores, true, q, false, {in_use(scratch_.grad_keys), count, seen}, accumulate);
    multiply(weights, true, grad_output, false, {in_use(scratch_.grad_values), count, seen},
             accumulate);
  }

  const Attention& op_;
  Range samples_;
  const AttentionWorkspace& scratch_;
  const RunOp& run_;
  // These belong to the current head.
  ConstTensor queries_;
  ConstTensor keys_;
  ConstTensor values_;
  ConstTensor grad_output_;
};

}  // namespace

Index workspace_bytes(const Attention& op, const AttentionTiling& tiling) {
  return AttentionWorkspace(op, tiling).scratch.used();
}

void lower(const Attention& op, Range samples, Index kv_head, const AttentionTiling& tiling,
           Bytes workspace, const RunOp& run) {
  const AttentionWorkspace scratch(op, tiling, workspace);
  AttentionLowering(op, samples, scratch, run).attend(kv_head, tiling.queries);
}

}  // namespace lockstep::ops
