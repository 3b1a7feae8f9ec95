#include "src/model/loss.h"

namespace lockstep {

Loss::Loss(LossKind kind, Device& device, Index most_rows)
    : kind_(kind),
      losses_(device, most_rows),
      scores_(device, most_rows),
      second_scores_(device, most_rows),
      weights_(device, most_rows) {}

void Loss::weigh(Stream& stream, ConstIndices labels, const ops::LossRows& rows) const {
  const Tensor weights = weights_.first(std::ssize(labels));
  stream.run(ops::GatherRows{class_weights, labels, weights.with_columns(1)});
  stream.run(ops::ScaleRows{rows.gradient, weights});
  stream.run(ops::ScaleRows{rows.losses.with_columns(1), weights});
}

void Loss::add(Stream& stream, const Batch& batch, ConstTensor outputs, LossTotals* totals,
               Tensor gradient, float gradient_scale) const {
  if (is_tree(kind_)) return stream.run(ops::AddUp{ops::Summand::kValue, outputs, &totals->loss});
  const Index count = takes_classes(kind_) ? std::ssize(batch.labels) : batch.samples;
  const Index columns = outputs.size() / count;
  const ops::LossRows rows{outputs.with_columns(columns), losses_.first(count),
                           scores_.first(count), gradient.with_columns(columns), gradient_scale};
  const Floats second = second_scores_.first(counts_top_five || is_regression(kind_) ? count : 0);
  const auto distance = [&](ops::Distance kind) {
    stream.run(ops::DistanceLoss{kind, rows, batch.targets.with_columns(columns), second, units});
  };
  switch (kind_) {
    case LossKind::kSoftmax:
      stream.run(ops::SoftmaxLoss{rows, batch.labels, gradient.empty() ? 0 : smoothing, second});
      if (!gradient.empty() && !class_weights.empty()) weigh(stream, batch.labels, rows);
      break;
    case LossKind::kTree:
    case LossKind::kForest: break;
    case LossKind::kSquared: distance(ops::Distance::kSquared); break;
    case LossKind::kAbsolute: distance(ops::Distance::kAbsolute); break;
    case LossKind::kLogistic: distance(ops::Distance::kLogistic); break;
  }
  stream.run(ops::AddUp{ops::Summand::kValue, rows.losses, &totals->loss});
  stream.run(ops::AddUp{ops::Summand::kValue, rows.scores, &totals->score});
  if (!second.empty()) stream.run(ops::AddUp{ops::Summand::kValue, second, &totals->second_score});
}

}  // namespace lockstep
