#include "ops/upload.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// The last node of a graph. Its forward pass adds to the pass's totals, and in training it writes
// the gradient of its input at once, so it has no backward pass.
class LossLayer : public Layer {
 public:
  LossLayer(LossSettings settings, Index predictions)
      : Layer({.kind = LayerKind::kLoss, .output = {1}, .reach = Reach::kRow}),
        settings_(std::move(settings)),
        predictions_(predictions) {}

  void allocate(Device& device, Stream& stream, const Capacity& capacity,
                Precision /*precision*/) override {
    for (Buffer<float>* each : {&losses_, &scores_, &second_scores_, &weights_})
      *each = {device, capacity.samples * predictions_};
    const auto upload = [&](const std::vector<float>& values, Upload<float>& memory) {
      if (values.empty()) return ConstTensor();
      memory = {device, std::ssize(values)};
      return ConstTensor(memory.send(stream, values));
    };
    class_weights_ = upload(settings_.class_weights, class_weights_memory_).with_columns(1);
    units_ = upload(settings_.units, units_memory_);
  }

  void forward(const LayerContext& context) override {
    const Pass& pass = context.pass;
    if (pass.totals == nullptr) return;
    const auto reduce_sum = [&](ConstTensor values, double& total) {
      if (!values.empty()) context.run(ops::ReduceSum{ops::Summand::kValue, values, &total});
    };
    if (is_tree(settings_.kind)) return reduce_sum(context.input, pass.totals->loss);
    const Index count = pass.rows(predictions_, predictions_);
    const Range rows = pass.chunk.value_or(Range{0, count});
    score(context, rows);
    if (rows.end < count) return;
    reduce_sum(losses_.first(count), pass.totals->loss);
    reduce_sum(scores_.first(count), pass.totals->score);
    reduce_sum(second_scores({0, count}), pass.totals->second_score);
  }

  void backward(const LayerContext& /*context*/) override {}

 private:
  Floats second_scores(Range rows) const {
    return settings_.counts_top_five || is_regression(settings_.kind) ? second_scores_[rows]
                                                                      : Floats();
  }

  void score(const LayerContext& context, Range some) const {
    const Pass& pass = context.pass;
    const Index columns = context.input.size() / some.size();
    const ops::LossRows rows{context.input.with_columns(columns), losses_[some], scores_[some],
                             context.grad_input.with_columns(columns), pass.gradient_scale};
    if (settings_.kind != LossKind::kSoftmax) {
      const auto distance = settings_.kind == LossKind::kSquared    ? ops::Distance::kSquared
                            : settings_.kind == LossKind::kAbsolute ? ops::Distance::kAbsolute
                                                                    : ops::Distance::kLogistic;
      return context.run(ops::DistanceLoss{distance, rows, pass.targets.with_columns(columns),
                                           second_scores(some), units_});
    }
    const ConstIndices labels = slice(pass.labels, some);
    context.run(ops::SoftmaxLoss{rows, labels, pass.training ? settings_.smoothing : 0,
                                 second_scores(some)});
    if (!pass.training || class_weights_.empty()) return;
    const Tensor weights = weights_[some];
    context.run(ops::GatherRows{class_weights_, labels, weights.with_columns(1)});
    context.run(ops::ScaleRows{rows.gradient, weights});
    context.run(ops::ScaleRows{rows.losses.with_columns(1), weights});
  }

  LossSettings settings_;
  Index predictions_;  // In a sample.
  Buffer<float> losses_;
  Buffer<float> scores_;
  Buffer<float> second_scores_;
  Buffer<float> weights_;
  Upload<float> class_weights_memory_;
  Upload<float> units_memory_;
  ConstTensor class_weights_;  // (classes, 1)
  ConstTensor units_;
};

}  // namespace

std::unique_ptr<Layer> make_loss(LossSettings settings, Index predictions) {
  return std::make_unique<LossLayer>(std::move(settings), predictions);
}

}  // namespace lockstep
