// Attention through cuDNN's fused kernels, which read the heads in place from the qkv matrix.
//
// To be deterministic, the backward pass writes out the gradient of every score: 2 bytes for each
// head, query and key. Where that is too much, it is split into several calls that share one
// workspace: by sample, then by key/value head, and last by the query heads of one key/value head.
#include <cmath>
#include <tuple>
#include <vector>

#include "ops/cuda/cudnn.h"

namespace lockstep::ops::cuda {
namespace {

// A call with fewer queries, counted over its heads, would leave multiprocessors idle. This wins
// over kMostCudnnWorkspace, and also bounds the number of launches.
constexpr Index kLeastQueries = 32768;
// One head needs this much at a context of 46,000.
constexpr Index kMostAttentionWorkspace = Index{4} << 30;

// Into how many pieces each axis is cut.
struct AttentionSplit {
  Index samples = 1;
  Index kv_heads = 1;
  Index group = 1;  // The query heads of one key/value head.
};

// `bytes` is what cuDNN asks for the whole op. The split may change bits, so it must not depend on
// the memory that is free.
AttentionSplit split_of(const Attention& op, Index bytes) {
  const Index limit = op.workspace_limit > 0 ? op.workspace_limit : kMostCudnnWorkspace;
  if (!op.backward() || bytes <= limit) return {};
  const Index of_sample = ceil_div(bytes, op.samples());
  if (of_sample <= limit) return {ceil_div(op.samples(), limit / of_sample)};

  const Index most_heads = limit / ceil_div(of_sample, op.heads);
  const Index least_heads = op.workspace_limit > 0 ? 1 : ceil_div(kLeastQueries, op.seq_len);
  const auto pieces = [&](Index count, Index heads_in_each) {
    const Index needed = ceil_div(count, std::max<Index>(1, most_heads / heads_in_each));
    return std::clamp<Index>(count / ceil_div(least_heads, heads_in_each), 1, needed);
  };
  const Index group = op.heads / op.kv_heads;
  if (const Index parts = pieces(group, 1); parts > 1) return {op.samples(), op.kv_heads, parts};
  return {op.samples(), pieces(op.kv_heads, group)};
}

struct AttentionCall {
  Range samples;
  Range heads;
  Range kv_heads;
  Index part = 0;  // Which piece of its group it has.

  auto shape() const { return std::tuple(samples.size(), heads.size(), kv_heads.size()); }
};

AttentionCall whole_of(const Attention& op) {
  return {{0, op.samples()}, {0, op.heads}, {0, op.kv_heads}};
}

std::vector<AttentionCall> calls_of(const Attention& op, const AttentionSplit& split) {
  const Index group = op.heads / op.kv_heads;
  std::vector<AttentionCall> calls;
  for (Index i = 0; i < split.samples * split.kv_heads; ++i) {
    const Range samples = piece_of({0, op.samples()}, i / split.kv_heads, split.samples);
    const Range kv_heads = piece_of({0, op.kv_heads}, i % split.kv_heads, split.kv_heads);
    const Range heads{kv_heads.begin * group, kv_heads.end * group};
    for (Index part = 0; part < split.group; ++part)
      calls.push_back({samples, piece_of(heads, part, split.group), kv_heads, part});
  }
  return calls;
}

Range rows_of(const Attention& op, Range samples) {
  return {samples.begin * op.seq_len, samples.end * op.seq_len};
}

// The columns of the keys and then the values, in qkv or its gradient.
Range kv_columns(const Attention& op) { return {op.heads * op.head_size(), op.qkv.columns}; }

using AttentionTensors = std::array<ConstTensor, GraphSpec::kMostTensors>;

// The call's tensors, in the order of GraphSpec::AttentionTensor. If `partials` is not empty, the
// gradients of keys and values go there, in one slice of rows for each part of a group.
AttentionTensors tensors_of(const Attention& op, const AttentionCall& call,
                            const Tensor& partials = {}) {
  const Range rows = rows_of(op, call.samples);
  const auto heads_in = [&](const ConstTensor& all, Range heads, Index skipped = 0) {
    return all.column_range(
        {(skipped + heads.begin) * op.head_size(), (skipped + heads.end) * op.head_size()});
  };
  const auto of_queries = [&](const ConstTensor& all) {
    return heads_in(all.row_range(rows), call.heads);
  };
  const ConstTensor kv = op.qkv.block(rows, kv_columns(op));
  AttentionTensors tensors{of_queries(op.qkv), heads_in(kv, call.kv_heads),
                           heads_in(kv, call.kv_heads, op.kv_heads),
                           of_queries(op.backward() ? op.output : ConstTensor(op.out)),
                           op.log_sum_exp.block(call.samples, rows_of(op, call.heads))};
  if (!op.backward()) return tensors;
  const ConstTensor grad_kv = partials.empty()
                                  ? op.out.block(rows, kv_columns(op))
                                  : partials.row_range(rows_of(op, {call.part, call.part + 1}));
  tensors[GraphSpec::kGradOutput] = of_queries(op.grad_output);
  tensors[GraphSpec::kGradQueries] = of_queries(op.out);
  tensors[GraphSpec::kGradKeys] = heads_in(grad_kv, call.kv_heads);
  tensors[GraphSpec::kGradValues] = heads_in(grad_kv, call.kv_heads, op.kv_heads);
  return tensors;
}

GraphSpec spec_of(const Attention& op, const AttentionTensors& tensors) {
  GraphSpec spec{
      .kind = op.backward() ? GraphSpec::Kind::kAttentionBackward : GraphSpec::Kind::kAttention,
      .causal = op.causal,
      .scale = 1 / std::sqrt(static_cast<float>(op.head_size())),
      .window = static_cast<int>(op.window)};
  std::ranges::transform(tensors, spec.tensors.begin(), [&](const ConstTensor& heads) {
    return GraphTensor{
        heads.type,
        {heads.rows / op.seq_len, heads.columns / op.head_size(), op.seq_len, op.head_size()},
        {op.seq_len * heads.stride, op.head_size(), heads.stride, 1}};
  });
  // cuDNN before 9.26 reads these only if they are packed, so a call with some heads has one
  // sample.
  const ConstTensor& stats = tensors[GraphSpec::kLogSumExp];
  spec.tensors[GraphSpec::kLogSumExp] = {
      DType::kFp32,
      {stats.rows, stats.columns / op.seq_len, op.seq_len, 1},
      {stats.rows > 1 ? stats.stride : stats.columns, op.seq_len, 1, 1}};
  return spec;
}

class AttentionPlan : public Plan {
 public:
  AttentionPlan(Cudnn& library, const Attention& op) {
    if (!op.qkv.is_16_bit())
      throw NoPlan("cuDNN has attention only for --precision bf16 and fp16.");
    if (op.head_size() % 8 != 0) throw NoPlan("cuDNN needs heads of a multiple of 8 values.");
    const AttentionTensors whole = tensors_of(op, whole_of(op));
    for (const ConstTensor& tensor : whole) {
      if (tensor.alignment() < kWidestAccess) throw NoPlan("cuDNN needs aligned heads.");
    }
    const auto& of_whole = graphs_[whole_of(op).shape()] = library.build(spec_of(op, whole));
    const AttentionSplit split = split_of(op, of_whole->workspace_bytes());
    parts_ = split.group;
    calls_ = calls_of(op, split);

    Workspace scratch;
    const Tensor partials = take_partials(op, scratch);
    for (const AttentionCall& call : calls_) {
      const AttentionTensors tensors = tensors_of(op, call, partials);
      std::unique_ptr<Cudnn::Graph>& graph = graphs_[call.shape()];
      if (!graph) graph = library.build(spec_of(op, tensors));
      graph_bytes_ = std::max(graph_bytes_, graph->workspace_bytes());
      const ConstTensor& stats = tensors[GraphSpec::kLogSumExp];
      if (stats.alignment() < kWidestAccess) moved_stats_ = std::max(moved_stats_, stats.size());
    }
    if (graph_bytes_ > kMostAttentionWorkspace)
      throw NoPlan("cuDNN would need too much memory for so long a context.");
    scratch.matrix(DType::kFp32, 1, moved_stats_);
    scratch.take(graph_bytes_);
    bytes_ = scratch.used();
  }

  Index workspace_bytes() const override { return bytes_; }

  void run(const Queue& queue, const Op& any, Workspace scratch) const override {
    const auto& op = std::get<Attention>(any);
    const Tensor partials = take_partials(op, scratch);
    const Tensor aligned_stats = scratch.matrix(DType::kFp32, 1, moved_stats_);
    void* workspace = scratch.take(graph_bytes_);
    for (const AttentionCall& call : calls_) {
      AttentionTensors tensors = tensors_of(op, call, partials);
      // A context that is no multiple of 4 leaves some calls' statistics off a boundary.
      if (ConstTensor& stats = tensors[GraphSpec::kLogSumExp]; stats.alignment() < kWidestAccess) {
        const Tensor copy(aligned_stats.data, DType::kFp32, stats.rows, stats.columns);
        cuda::run(queue, cast(stats, copy));
        stats = copy;
      }
      GraphPointers pointers;
      std::ranges::transform(tensors, pointers.begin(), &ConstTensor::data);
      graphs_.at(call.shape())->run(queue, pointers, workspace);
      if (parts_ > 1 && call.heads.end == op.heads)
        cuda::run(queue,
                  SumSlices{partials, op.out.block(rows_of(op, call.samples), kv_columns(op))});
    }
  }

 private:
  Tensor take_partials(const Attention& op, Workspace& scratch) const {
    if (parts_ == 1) return {};
    return scratch.matrix(op.out.type, parts_ * op.seq_len, kv_columns(op).size());
  }

  std::vector<AttentionCall> calls_;
  // By the calls' shapes. Uneven pieces have two.
  std::map<std::tuple<Index, Index, Index>, std::unique_ptr<Cudnn::Graph>> graphs_;
  Index parts_ = 1;        // Of each key/value head's group.
  Index moved_stats_ = 0;  // The most values of log_sum_exp that a call must copy.
  Index graph_bytes_ = 0;
  Index bytes_ = 0;
};

}  // namespace

std::unique_ptr<Plan> plan_attention(Cudnn& library, const Attention& op) {
  return std::make_unique<AttentionPlan>(library, op);
}

}  // namespace lockstep::ops::cuda
