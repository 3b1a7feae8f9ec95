// Convolutions through cuDNN, which needs no im2col buffer.
#include "ops/cuda/cudnn.h"

namespace lockstep::ops::cuda {
namespace {

using ConvolveKind = Convolve::Kind;

GraphTensor channels_last(DType type, Index count, Index channels, Index height, Index width) {
  return {type,
          {count, channels, height, width},
          {height * width * channels, 1, width * channels, channels}};
}

// Most engines want symmetric padding, so use it whenever it gives the same output size.
Index pad_after(const Slide& slide) {
  const Index reach = slide.in + 2 * slide.pad - slide.size;
  if (reach >= 0 && reach / slide.stride + 1 == slide.out) return slide.pad;
  return std::max<Index>(0, slide.start_of(slide.out - 1) + slide.size - slide.in);
}

GraphSpec spec_of(const Convolve& op) {
  using enum GraphSpec::Kind;
  const auto& [down, across, channels] = op.window;
  return {.kind = op.kind == ConvolveKind::kForward         ? kConvolution
                  : op.kind == ConvolveKind::kInputGradient ? kInputGradient
                                                            : kWeightGradient,
          .tensors = {channels_last(op.type(), op.samples(), channels, down.in, across.in),
                      channels_last(op.type(), op.filters(), channels, down.size, across.size),
                      channels_last(op.type(), op.samples(), op.filters(), down.out, across.out)},
          .pad_before = {down.pad, across.pad},
          .pad_after = {pad_after(down), pad_after(across)},
          .stride = {down.stride, across.stride},
          .tensor_cores = op.tf32 || op.type() != DType::kFp32};
}

// Our weights have the filters last, as in Keras. cuDNN accepts such strides, but then offers the
// engines meant for filters first, so the weights are transposed into the workspace. Their gradient
// comes back the same way, and cuDNN gives it only in the operands' type.
class ConvolutionPlan : public Plan {
 public:
  ConvolutionPlan(Cudnn& library, const Convolve& op) {
    if (op.kind != ConvolveKind::kWeightGradient && op.out.type != op.type())
      throw NoPlan("cuDNN gives no fp32 images from 16-bit ones.");
    for (const ConstTensor& images :
         {op.kind == ConvolveKind::kInputGradient ? op.out : op.images,
          op.kind == ConvolveKind::kForward ? op.out : op.grad_output}) {
      if (!images.is_contiguous() || images.alignment() < kWidestAccess)
        throw NoPlan("cuDNN needs dense and aligned images.");
    }
    graph_ = library.build(spec_of(op));
    Workspace scratch;
    take_temporaries(op, scratch);
    bytes_ = scratch.used() + graph_->workspace_bytes();
  }

  Index workspace_bytes() const override { return bytes_; }

  void run(const Queue& queue, const Op& any, Workspace scratch) const override {
    const auto& op = std::get<Convolve>(any);
    const auto [filters, grad_images] = take_temporaries(op, scratch);
    void* rest = scratch.take(graph_->workspace_bytes());
    if (op.kind == ConvolveKind::kWeightGradient) {
      graph_->run(queue, {op.images.data, filters.data, op.grad_output.data}, rest);
      return cuda::run(queue, Transpose{filters, op.out, op.accumulate});
    }
    cuda::run(queue, Transpose{op.weights, filters});
    if (op.kind == ConvolveKind::kForward) {
      graph_->run(queue, {op.images.data, filters.data, op.out.data}, rest);
      if (!op.epilogue.empty()) cuda::run(queue, Pointwise{op.out, op.out, op.epilogue});
      return;
    }
    graph_->run(queue, {grad_images.data, filters.data, op.grad_output.data}, rest);
    if (op.accumulate) cuda::run(queue, add(grad_images, op.out, op.out));
  }

 private:
  // Returns the transposed weights, and the tensor to which cuDNN writes the input gradient.
  static std::pair<Tensor, Tensor> take_temporaries(const Convolve& op, Workspace& scratch) {
    const Tensor filters = scratch.matrix(op.type(), op.filters(), op.window.patch());
    const bool adds = op.kind == ConvolveKind::kInputGradient && op.accumulate;
    return {filters, adds ? scratch.matrix(op.out.type, op.out.rows, op.out.columns) : op.out};
  }

  std::unique_ptr<Cudnn::Graph> graph_;
  Index bytes_ = 0;
};

}  // namespace

std::unique_ptr<Plan> plan_convolution(Cudnn& library, const Convolve& op) {
  return std::make_unique<ConvolutionPlan>(library, op);
}

}  // namespace lockstep::ops::cuda
