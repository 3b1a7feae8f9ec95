#include "src/model/loss.h"

namespace lockstep {

Loss::Loss(LossKind kind, Device& device, Index most_samples)
    : kind_(kind), losses_(device, most_samples), scores_(device, most_samples) {}

void Loss::add(Stream& stream, const Batch& batch, ConstFloats outputs, LossTotals* totals,
               Floats gradient, float gradient_scale) const {
  const ops::LossRows rows{outputs,
                           std::ssize(outputs) / batch.samples,
                           losses_.first(batch.samples),
                           scores_.first(batch.samples),
                           gradient,
                           gradient_scale};
  const auto distance = [&](ops::Distance kind) {
    stream.run(ops::DistanceLoss{kind, rows, batch.targets});
  };
  switch (kind_) {
    case LossKind::kSoftmax: stream.run(ops::SoftmaxLoss{rows, batch.labels}); break;
    case LossKind::kSquared: distance(ops::Distance::kSquared); break;
    case LossKind::kAbsolute: distance(ops::Distance::kAbsolute); break;
    case LossKind::kLogistic: distance(ops::Distance::kLogistic); break;
  }
  stream.run(ops::AddUp{ops::Summand::kValue, rows.losses, &totals->loss});
  stream.run(ops::AddUp{ops::Summand::kValue, rows.scores, &totals->score});
}

}  // namespace lockstep
