#include "ops/cuda/plan_check.h"

#include <cmath>

namespace lockstep::ops::cuda {
namespace {

// The relative error allowed. It covers a few roundings that fall the other way, and in fp32 a
// different order in a sum of millions of terms.
float tolerance_of(DType type, bool tf32) {
  return type == DType::kBf16 ? 0x1p-5F : type == DType::kFp16 || tf32 ? 0x1p-8F : 0x1p-11F;
}

// Operands of this magnitude give sums near 1, so that a missing bias shows.
float one_over_root(Index terms) { return 1 / std::sqrt(static_cast<float>(terms)); }

std::vector<Tensor*> results_of(Matmul& op) { return {&op.out, &op.epilogue.pre_activation}; }
std::vector<Tensor*> results_of(Convolve& op) { return {&op.out}; }
std::vector<Tensor*> results_of(Attention& op) {
  return op.backward() ? std::vector{&op.out} : std::vector{&op.out, &op.log_sum_exp};
}

class PlanTrial {
 public:
  PlanTrial(Device& device, CudaStream& stream) : device_(device), stream_(stream) {}

  template <class Chosen>
  std::string fault_of(const Plan& plan, Chosen op) {
    if (plan.workspace_bytes() > stream_.workspace_size() + device_.available_bytes())
      throw NoPlan("the GPU has no room for a plan.");
    const float tolerance = tolerance_of(make_up_operands(op), op.tf32);
    Chosen other = op;
    for (Chosen* each : {&op, &other}) {
      for (Tensor* result : results_of(*each)) *result = scratch_for(*result);
    }
    run_afresh(op, &plan);
    run_afresh(other, &plan);
    if (error_of(op, other) > 0) return "the library's result changes from run to run.";
    run_afresh(other, nullptr);
    if (error_of(op, other) <= tolerance) return "";
    return "the library's result differs from the fallback's.";
  }

 private:
  // Allocates a tensor with the layout and alignment of `like`.
  Tensor scratch_for(const ConstTensor& like) {
    if (like.empty()) return {};
    const Index offset = like.alignment() % kWidestAccess;
    const Index bytes = offset + like.rows * like.stride * element_bytes(like.type);
    if (bytes > device_.available_bytes()) throw NoPlan("the GPU has no room to check a plan.");
    Tensor own(arrays_.emplace_back(device_, bytes).span().data() + offset, like.type, like.rows,
               like.columns);
    own.stride = like.stride;
    own.is_padded = like.is_padded;
    return own;
  }

  Tensor random(const ConstTensor& like, float bound = 1) {
    const Tensor own = scratch_for(like);
    run(stream_.queue(), FillRandomly{own, Key(1).with(std::ssize(arrays_)), bound});
    return own;
  }

  // Each overload gives the op random operands, and returns their type.
  DType make_up_operands(Matmul& op) {
    op.left.matrix = random(op.left.matrix);
    op.right.matrix = random(op.right.matrix, one_over_root(op.depth()));
    op.epilogue.residual = random(op.epilogue.residual);
    const Tensor bias = random(op.epilogue.bias);
    const Tensor working_bias = scratch_for(op.working_bias);
    if (!working_bias.empty()) stream_.run(cast(bias, working_bias), nullptr);
    op.epilogue.bias = bias;
    op.working_bias = working_bias;
    return op.left.matrix.type;
  }

  DType make_up_operands(Convolve& op) {
    const bool to_weights = op.kind == Convolve::Kind::kWeightGradient;
    if (op.kind != Convolve::Kind::kInputGradient) op.images = random(op.images);
    if (!to_weights) op.weights = random(op.weights, one_over_root(op.window.patch()));
    if (op.kind != Convolve::Kind::kForward)
      op.grad_output = random(op.grad_output, to_weights ? one_over_root(op.grad_output.rows) : 1);
    op.epilogue = {};  // cuDNN does not run it, and a relu would hide half of its results.
    return op.type();
  }

  DType make_up_operands(Attention& op) {
    op.qkv = random(op.qkv, 2);  // Large enough for a query to prefer some keys.
    if (!op.backward()) return op.qkv.type;
    Attention forward = op;
    forward.grad_output = {};
    op.output = forward.out = scratch_for(op.output);
    op.log_sum_exp = forward.log_sum_exp = scratch_for(op.log_sum_exp);
    stream_.run(forward, nullptr);
    op.grad_output = random(op.grad_output);
    return op.qkv.type;
  }

  // The results start from the same values each time, since the op may add to them.
  template <class Chosen>
  void run_afresh(Chosen& op, const Plan* plan) {
    for (const Tensor* result : results_of(op)) run(stream_.queue(), FillRandomly{*result, Key(2)});
    stream_.run(op, plan);
  }

  // Returns the worse of two relative errors: the largest, which finds a single wrong value, and
  // the root mean square, which finds many small errors. A NaN gives infinity.
  template <class Chosen>
  float error_of(Chosen& found, Chosen& expected) {
    constexpr Index kMostBlocks = 1024;
    constexpr Index kBlockValues = 1 << 16;
    constexpr Index kFewValues = 32;
    float worst = 0;
    for (size_t i = 0; i < results_of(found).size(); ++i) {
      const ConstTensor result = *results_of(found)[i];
      const Buffer<Difference> parts(device_,
                                     std::min(ceil_div(result.size(), kBlockValues), kMostBlocks));
      run(stream_.queue(), Compare{result, *results_of(expected)[i], parts.span()});
      Difference all;
      for (const Difference& part : read_back(stream_, parts.span())) all += part;
      if (!std::isfinite(all.squared_errors)) return std::numeric_limits<float>::infinity();
      if (all.largest_error == 0) continue;
      // A result of a few values may cancel to near zero, while its rounding errors do not.
      const float least = result.size() < kFewValues ? 0.25F : 0;
      worst = std::max({worst, all.largest_error / std::max(all.largest_value, least),
                        std::sqrt(all.squared_errors / std::max(all.squares, least * least))});
    }
    return worst;
  }

  Device& device_;
  CudaStream& stream_;
  std::vector<Buffer<std::byte>> arrays_;
};

}  // namespace

std::string fault_of(const Plan& plan, const Op& op, Device& device, CudaStream& stream) {
  PlanTrial trial(device, stream);
  if (const auto* product = std::get_if<Matmul>(&op)) return trial.fault_of(plan, *product);
  if (const auto* attention = std::get_if<Attention>(&op)) return trial.fault_of(plan, *attention);
  return trial.fault_of(plan, std::get<Convolve>(op));
}

}  // namespace lockstep::ops::cuda
