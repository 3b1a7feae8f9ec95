#include "src/model/layer.h"

namespace lockstep {
namespace {

// Normalises the last axis over all else that goes through the model at once. A single row has no
// spread, so it takes the running statistics, as scoring does.
class BatchNormLayer : public Layer {
 public:
  explicit BatchNormLayer(const LayerSetup& setup)
      : Layer(setup.input),
        columns_(setup.input.back()),
        epsilon_(static_cast<float>(setup.arguments.number("eps", cli::kPositive, 1e-5))),
        momentum_(static_cast<float>(setup.arguments.number("momentum", {.high = 1}, 0.1))),
        gain_{.name = setup.name + "/gain", .shape = {columns_}, .ones = {0, columns_}},
        bias_{setup.name + "/bias", {columns_}},
        running_{.name = setup.name + "/running",
                 .shape = {2, columns_},
                 .ones = {columns_, 2 * columns_},
                 .role = Parameter::Role::kStatistics} {}

  std::vector<Parameter*> parameters() override { return {&gain_, &bias_, &running_}; }

  bool absorb(ops::Activation activation) override {
    if (slope_from_output(activation)) activation_ = activation;
    return activation_ == activation;
  }

  MemoryUse memory_use() const override {
    return {.keeps_input = true,
            .keeps_output = activation_ != ops::Activation::kIdentity,
            .gradient_in_place = true};
  }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& /*capacity*/) override {
    for (Buffer<float>* pair : {&sums_, &moments_, &gradient_sums_}) *pair = {device, 2 * columns_};
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    const Index rows = std::ssize(in) / columns_;
    op_ = {.x = in,
           .sums = sums_.span(),
           .moments = moments_.span(),
           .gain = gain_.values,
           .bias = bias_.values,
           .running = running_.values,
           .columns = columns_,
           .count = static_cast<float>(rows),
           .epsilon = epsilon_,
           .activation = activation_};
    out_ = out;
    if (pass.training) {
      pass.stream.run(ops::ColumnSums{in, half(sums_, 0)});
      pass.stream.run(ops::ColumnSums{
          in, half(sums_, 1), false, Term::kSquaredDeviation, half(sums_, 0), {}, 1 / op_.count});
      if (!pass.accumulate) pass.stream.zero(running_.gradient);
      run(pass, Stage::kReport, running_.gradient);
    }
    if (pass.training && rows > 1) {
      op_.gradient_sums = gradient_sums_.span();
    } else {
      op_.sums = running_.values;
      op_.count = 1;
    }
    run(pass, Stage::kMoments, moments_.span());
    run(pass, Stage::kNormalize, out);
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats /*spare*/) override {
    if (activation_ != ops::Activation::kIdentity)
      pass.stream.run(ops::ActivateBackward{activation_, out_, gradient});
    pass.stream.run(ops::ColumnSums{gradient, half(gradient_sums_, 0)});
    pass.stream.run(ops::ColumnSums{gradient, half(gradient_sums_, 1), false, Term::kTimesNormal,
                                    op_.moments, op_.x});
    pass.stream.run(ops::ColumnSums{half(gradient_sums_, 0), bias_.gradient, pass.accumulate});
    pass.stream.run(ops::ColumnSums{half(gradient_sums_, 1), gain_.gradient, pass.accumulate});
    run(pass, Stage::kBackward, gradient);
    return gradient;
  }

  void after_step(Stream& stream, ConstFloats summed_gradient, Index samples) override {
    const Index rows = samples * (size_of(output_shape()) / columns_);
    stream.run(ops::BatchNorm{.stage = Stage::kTrack,
                              .sums = slice(summed_gradient, running_.place),
                              .out = running_.values,
                              .columns = columns_,
                              .count = static_cast<float>(rows),
                              .momentum = momentum_});
  }

 private:
  using Stage = ops::BatchNorm::Stage;
  using Term = ops::ColumnSums::Term;

  Floats half(const Buffer<float>& sums, Index which) const {
    return sums.span().subspan(which * columns_, columns_);
  }

  void run(const Pass& pass, Stage stage, Floats out) {
    op_.stage = stage;
    op_.out = out;
    pass.stream.run(op_);
  }

  Index columns_;
  float epsilon_;
  float momentum_;
  Parameter gain_;
  Parameter bias_;
  Parameter running_;
  ops::Activation activation_ = ops::Activation::kIdentity;
  ConstFloats out_;
  Buffer<float> moments_;
  Buffer<float> sums_;
  Buffer<float> gradient_sums_;
  ops::BatchNorm op_;
};

}  // namespace

std::unique_ptr<Layer> make_batchnorm(const LayerSetup& setup, Layer* /*previous*/) {
  return std::make_unique<BatchNormLayer>(setup);
}

}  // namespace lockstep
