// The losses of one output. See README.md; needs layers.inl.

struct DistanceTerms {
  Real loss;
  Real score;
  Real slope;
};

LOCKSTEP_LANES DistanceTerms distance_terms(Distance kind, Real output, Real target) {
  const Real error = output - target;
  if (kind == Distance::kSquared) return {error * error, error * error, 2.0F * error};
  if (kind == Distance::kAbsolute) {
    return {abs(error), error * error,
            select(error < 0.0F, -1.0F, select(0.0F < error, 1.0F, 0.0F))};
  }
  const Real positive = select(0.5F < target, 1.0F, 0.0F);
  return {select(output < 0.0F, 0.0F, output) - output * target + log1p(exp(-abs(output))),
          select(0.0F < output, positive, 1.0F - positive), sigmoid(output) - target};
}

// Writes the gradient, and returns the terms for the caller to add up over the row.
template <class At>
LOCKSTEP_LANES DistanceTerms apply(const DistanceLoss& op, Index row, At at) {
  const Index start = row * op.rows.columns;
  const DistanceTerms terms = distance_terms(op.kind, at.load(op.rows.outputs.data() + start),
                                             at.load(op.targets.data() + start));
  if (!op.rows.gradient.empty()) {
    const float scale = op.rows.gradient_scale / static_cast<float>(op.rows.columns);
    at.store(op.rows.gradient.data() + start, terms.slope * scale);
  }
  return terms;
}
