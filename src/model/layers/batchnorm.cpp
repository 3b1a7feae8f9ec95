#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Normalises each channel (the last axis) over the micro-batch. A single row has no variance, so it
// uses the running statistics, as evaluation and a frozen layer do.
class BatchNormLayer : public Layer {
 public:
  explicit BatchNormLayer(const LayerSetup& setup)
      : Layer({.kind = LayerKind::kBatchNorm,
               .output = setup.input,
               .keeps_input = true,
               .gradient_storage = GradientStorage::kAnywhere}),
        columns_(setup.input.back()),
        epsilon_(static_cast<float>(setup.arguments.number("eps", cli::kPositive, 1e-5))),
        gain_{.name = setup.name + "/gain", .shape = {columns_}, .ones = {0, columns_}},
        bias_{setup.name + "/bias", {columns_}},
        running_{
            .name = setup.name + "/running",
            .shape = {2, columns_},
            .ones = {columns_, 2 * columns_},
            .role = Parameter::Role::kStatistics,
            .rows_of_a_sample = size_of(setup.input) / columns_,
            .momentum = static_cast<float>(setup.arguments.number("momentum", {.high = 1}, 0.1))} {
    parameters_ = {&gain_, &bias_, &running_};
    traits_.epilogue.bias = &bias_;
  }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& /*capacity*/,
                Precision /*precision*/) override {
    memory_ = {device, 4 * columns_};
    const Tensor pairs = Tensor(memory_.span()).with_columns(columns_);
    sums_ = pairs.row_range({0, 2});
    moments_ = pairs.row_range({2, 4});
  }

  void forward(const LayerContext& context) override {
    if (!context.recomputes) find_moments(context);
    context.run(
        ops::BatchNorm{context.input, moments_, gain_.values, context.output, context.epilogue});
  }

  void backward(const LayerContext& context) override {
    const ConstTensor& x = context.input;
    // The gradient of the input needs the sums of this micro-batch alone.
    const bool accumulate = context.pass.accumulate;
    const Tensor grad_bias = accumulate ? sums_.row(0) : bias_.gradient;
    const Tensor grad_gain = accumulate ? sums_.row(1) : gain_.gradient;
    context.run(ops::BatchNormGradientSums{context.activation_backward(), x, moments_, grad_bias,
                                           grad_gain});
    if (accumulate) {
      context.run(ops::ColumnSums{grad_bias, bias_.gradient, true});
      context.run(ops::ColumnSums{grad_gain, gain_.gradient, true});
    }
    if (context.grad_input.empty()) return;
    const bool is_of_batch = x.rows > 1 && !running_.is_frozen;
    context.run(ops::BatchNormBackward{
        x, moments_, gain_.values, is_of_batch ? grad_bias : Tensor(),
        is_of_batch ? grad_gain : Tensor(), context.grad_output, context.grad_input});
  }

 private:
  void find_moments(const LayerContext& context) const {
    const ConstTensor& x = context.input;
    ops::BatchNormMoments moments{
        .x = x, .running = running_.values, .moments = moments_, .epsilon = epsilon_};
    if (context.pass.training && !running_.is_frozen) {
      context.run(ops::BatchNormSums{x, sums_});
      moments.sums = sums_;
      moments.report = running_.gradient;
      moments.accumulate = context.pass.accumulate;
    }
    context.run(moments);
  }

  Index columns_;
  float epsilon_;
  Parameter gain_;
  Parameter bias_;
  Parameter running_;
  Buffer<float> memory_;
  Tensor sums_;  // Column sums of the input, and later of grad_output.
  Tensor moments_;
};

}  // namespace

Layers make_batchnorm(const LayerSetup& setup) {
  return only(std::make_unique<BatchNormLayer>(setup));
}

}  // namespace lockstep
