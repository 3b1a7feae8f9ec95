// Attention through cuDNN's fused kernels, which read the heads in place from the qkv matrix.
#include <cmath>

#include "ops/cuda/cudnn.h"

namespace lockstep::ops::cuda {
namespace {

// The op's tensors, in the order of GraphSpec::AttentionTensor.
std::array<ConstTensor, GraphSpec::kMostTensors> tensors_of(const Attention& op) {
  const Index keys = op.heads * op.head_size();
  const Index values = keys + op.kv_heads * op.head_size();
  const auto parts = [&](const ConstTensor& all) {
    return std::array{all.column_range({0, keys}), all.column_range({keys, values}),
                      all.column_range({values, all.columns})};
  };
  const auto [q, k, v] = parts(op.qkv);
  if (!op.backward()) return {q, k, v, op.out, op.log_sum_exp};
  const auto [grad_q, grad_k, grad_v] = parts(op.out);
  return {q, k, v, op.output, op.log_sum_exp, op.grad_output, grad_q, grad_k, grad_v};
}

GraphSpec spec_of(const Attention& op) {
  GraphSpec spec{
      .kind = op.backward() ? GraphSpec::Kind::kAttentionBackward : GraphSpec::Kind::kAttention,
      .causal = op.causal,
      .scale = 1 / std::sqrt(static_cast<float>(op.head_size()))};
  std::ranges::transform(tensors_of(op), spec.tensors.begin(), [&](const ConstTensor& heads) {
    return GraphTensor{heads.type,
                       {op.samples(), heads.columns / op.head_size(), op.seq_len, op.head_size()},
                       {op.seq_len * heads.stride, op.head_size(), heads.stride, 1}};
  });
  spec.tensors[GraphSpec::kLogSumExp] = {DType::kFp32,
                                         {op.samples(), op.heads, op.seq_len, 1},
                                         {op.log_sum_exp.stride, op.seq_len, 1, 1}};
  return spec;
}

// The same op for some of its samples.
Attention part_of(Attention op, Index first, Index count) {
  const Range rows{first * op.seq_len, (first + count) * op.seq_len};
  for (ConstTensor* input : {&op.qkv, &op.grad_output, &op.output}) *input = input->row_range(rows);
  op.out = op.out.row_range(rows);
  op.log_sum_exp = op.log_sum_exp.row_range({first, first + count});
  return op;
}

// To be deterministic, the backward pass writes out the gradient of every score. Where that would
// take too much memory, the samples go through in equal groups.
class AttentionPlan : public Plan {
 public:
  AttentionPlan(Cudnn& library, const Attention& op) : group_(op.samples()) {
    if (!op.qkv.is_16_bit())
      throw NoPlan("cuDNN has attention only for --precision bf16 and fp16.");
    if (op.head_size() % 8 != 0) throw NoPlan("cuDNN needs heads of a multiple of 8 values.");
    graph_ = library.build(spec_of(op));
    if (graph_->workspace_bytes() > kMostCudnnWorkspace) {
      group_ = kMostCudnnWorkspace / ceil_div(graph_->workspace_bytes(), op.samples());
      if (group_ == 0) throw NoPlan("cuDNN would need too much memory for so long a context.");
      while (op.samples() % group_ != 0) --group_;
      graph_ = library.build(spec_of(part_of(op, 0, group_)));
    }
    for (Index first = 0; first < op.samples(); first += group_) {
      for (const ConstTensor& tensor : tensors_of(part_of(op, first, group_))) {
        if (tensor.alignment() < kWidestAccess) throw NoPlan("cuDNN needs aligned heads.");
      }
    }
  }

  Index workspace_bytes() const override { return graph_->workspace_bytes(); }

  void run(const Queue& queue, const Op& any, Workspace room) const override {
    const auto& op = std::get<Attention>(any);
    void* workspace = room.take(workspace_bytes());
    for (Index first = 0; first < op.samples(); first += group_) {
      GraphPointers pointers;
      std::ranges::transform(tensors_of(part_of(op, first, group_)), pointers.begin(),
                             &ConstTensor::data);
      graph_->run(queue, pointers, workspace);
    }
  }

 private:
  Index group_;  // Samples in one call.
  std::unique_ptr<Cudnn::Graph> graph_;
};

}  // namespace

std::unique_ptr<Plan> plan_attention(Cudnn& library, const Attention& op) {
  return std::make_unique<AttentionPlan>(library, op);
}

}  // namespace lockstep::ops::cuda
