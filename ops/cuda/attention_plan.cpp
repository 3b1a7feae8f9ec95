// Attention through cuDNN's fused kernels, which read the heads where the projection left them.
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

class AttentionPlan : public Plan {
 public:
  AttentionPlan(Cudnn& library, const Attention& op) {
    if (!op.qkv.is_16_bit())
      throw NoPlan("cuDNN has attention only for --precision bf16 and fp16.");
    if (op.head_size() % 8 != 0) throw NoPlan("cuDNN needs heads of a multiple of 8 values.");
    for (const ConstTensor& tensor : tensors_of(op)) {
      if (tensor.alignment() < kWidestAccess) throw NoPlan("cuDNN needs aligned heads.");
    }
    graph_ = library.build(spec_of(op));
  }

  Index workspace_bytes() const override { return graph_->workspace_bytes(); }

  void run(const Queue& queue, const Op& op, Workspace room) const override {
    GraphPointers pointers;
    std::ranges::transform(tensors_of(std::get<Attention>(op)), pointers.begin(),
                           &ConstTensor::data);
    graph_->run(queue, pointers, room.take(workspace_bytes()));
  }

 private:
  std::unique_ptr<Cudnn::Graph> graph_;
};

}  // namespace

std::unique_ptr<Plan> plan_attention(Cudnn& library, const Attention& op) {
  return std::make_unique<AttentionPlan>(library, op);
}

}  // namespace lockstep::ops::cuda
