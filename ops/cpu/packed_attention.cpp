// Attention on the packed kernels. It follows ops/lowering.h, but packs keys and values once for
// all queries, and takes their gradients transposed, so that the scores are never packed at all.
#include <cmath>

#include "ops/cpu/kernels.h"
#include "ops/cpu/packed_kernels.h"
#include "ops/workspace.h"

namespace lockstep::ops::cpu {
namespace {

// One key/value head of one sample, with its query heads.
class PackedAttention {
 public:
  PackedAttention(const Attention& op, Index tile, Bytes memory)
      : op_(op), tile_(tile), workspace_(memory) {
    const Index size = op.head_size();
    const Index padded_size = round_up(size, PackedKernels::kPanel);
    // An odd number of cache lines in a row spreads a column over the cache.
    const Index padded_length =
        round_up(op.seq_len, 2 * PackedKernels::kPanel) + PackedKernels::kPanel;
    const auto take = [&](Index rows, Index columns) {
      return workspace_.matrix(DType::kFp32, rows, columns);
    };
    for (Tensor* each : {&spare_, &flipped_keys_, &by_position_})
      *each = take(padded_length, padded_size);
    for (Tensor* each : {&queries_, &result_}) *each = take(tile, size);
    scores_ = take(tile, padded_length);
    if (!op.backward()) return;
    flipped_values_ = take(padded_length, padded_size);
    grad_output_ = take(tile, size);
    grad_scores_ = take(tile, padded_length);
    for (Tensor* each : {&grad_keys_, &grad_values_}) *each = take(size, padded_length);
  }

  Index bytes() const { return workspace_.used(); }

  void attend(Index sample, Index kv_head) {
    sample_ = sample;
    const Range all{0, op_.seq_len};
    const Index key_head = op_.heads + kv_head;
    const Index value_head = key_head + op_.kv_heads;
    const ConstTensor keys = widened(head_of(op_.qkv, key_head, all), spare_);
    kernels_.pack({keys, true}, flipped_keys_.get<float>());
    if (op_.backward()) kernels_.pack({keys}, by_position_.get<float>());
    const ConstTensor values = widened(head_of(op_.qkv, value_head, all), spare_);
    kernels_.pack({values, op_.backward()},
                  (op_.backward() ? flipped_values_ : by_position_).get<float>());
    const Range group = piece_of({0, op_.heads}, kv_head, op_.kv_heads);
    for (Index head = group.begin; head < group.end; ++head) {
      // The last tile sees every key, so it goes first and the others add to its gradients.
      for (Index begin = (op_.seq_len - 1) / tile_ * tile_; begin >= 0; begin -= tile_) {
        const Range queries{begin, std::min(begin + tile_, op_.seq_len)};
        attend_tile(head, queries, head > group.begin || queries.end < op_.seq_len);
      }
    }
    if (!op_.backward()) return;
    transpose_fp32(grad_keys_.column_range(all), head_of(op_.out, key_head, all),
                   spare_.get<float>());
    transpose_fp32(grad_values_.column_range(all), head_of(op_.out, value_head, all),
                   spare_.get<float>());
  }

 private:
  template <class Matrix>
  Matrix head_of(const Matrix& all, Index head, Range positions) const {
    const Index first = sample_ * op_.seq_len;
    return all.block({first + positions.begin, first + positions.end},
                     {head * op_.head_size(), (head + 1) * op_.head_size()});
  }

  static ConstTensor widened(const ConstTensor& from, const Tensor& scratch) {
    if (!from.is_16_bit()) return from;
    const Tensor copy(scratch.data, DType::kFp32, from.rows, from.columns);
    run_here(cast(from, copy));
    return copy;
  }

  // out = weights * by_position_
  void mix_positions(const Tensor& weights, const Tensor& out) const {
    const Tensor sums = out.is_16_bit() ? result_.row_range({0, out.rows}) : out;
    for_each_piece(weights.columns, PackedKernels::kDepth, [&](Range some) {
      Panels panels = Panels::packed(by_position_.get<float>(), op_.seq_len);
      panels.values += some.begin * panels.depth_step;
      kernels_.multiply({weights.column_range(some)}, panels, sums, some.begin > 0);
    });
    store_sums(sums, out, {}, false);
  }

  void attend_tile(Index head, Range queries, bool accumulate) const {
    const Range rows{0, queries.size()};
    const Range seen{0, op_.causal ? queries.end : op_.seq_len};
    const Tensor weights = scores_.block(rows, seen);
    const Tensor grad_scores = grad_scores_.block(rows, seen);
    const Index first = head * op_.seq_len;
    const AttentionSoftmax softmax{
        weights,
        weights,
        op_.log_sum_exp.block({sample_, sample_ + 1}, {first + queries.begin, first + queries.end}),
        grad_scores,
        grad_scores,
        queries.begin,
        1 / std::sqrt(static_cast<float>(op_.head_size())),
        op_.causal,
        op_.window};
    const auto panels_of = [&](const Tensor& flipped) {
      return Panels::packed(flipped.get<float>(), op_.head_size());
    };
    const ConstTensor q = widened(head_of(op_.qkv, head, queries), queries_);
    const Tensor out = head_of(op_.out, head, queries);
    kernels_.multiply({q}, panels_of(flipped_keys_), weights, false);
    if (!op_.backward()) {
      run_here(softmax);
      return mix_positions(weights, out);
    }
    const ConstTensor grad_output = widened(head_of(op_.grad_output, head, queries), grad_output_);
    kernels_.multiply({grad_output}, panels_of(flipped_values_), grad_scores, false);
    run_here(softmax);
    mix_positions(grad_scores, out);
    kernels_.multiply({q, true}, Panels::in_place(grad_scores), grad_keys_.column_range(seen),
                      accumulate);
    kernels_.multiply({grad_output, true}, Panels::in_place(weights),
                      grad_values_.column_range(seen), accumulate);
  }

  const PackedKernels& kernels_ = *packed_kernels();
  const Attention& op_;
  Index tile_;
  Index sample_ = 0;
  Workspace workspace_;
  Tensor spare_;
  // These three are packed. The last has the values in the forward pass, and else the keys.
  Tensor flipped_keys_;
  Tensor flipped_values_;
  Tensor by_position_;
  // These belong to a tile of queries.
  Tensor queries_;
  Tensor grad_output_;
  Tensor result_;
  Tensor scores_;
  Tensor grad_scores_;
  // (head size, positions)
  Tensor grad_keys_;
  Tensor grad_values_;
};

}  // namespace

Index packed_attention_bytes(const Attention& op, Index tile) {
  return PackedAttention(op, tile, {}).bytes();
}

void attend_packed(const Attention& op, Index tile, Index sample, Index kv_head, Bytes scratch) {
  PackedAttention(op, tile, scratch).attend(sample, kv_head);
}

}  // namespace lockstep::ops::cpu
