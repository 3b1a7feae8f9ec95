// The ops of loss_ops.h. See README.md; needs layers.inl.

template <class Team>
LOCKSTEP_LANES void apply(const SoftmaxLoss& op, Index row, Team team) {
  const LossRows& rows = op.rows;
  const Index label = op.labels[row];
  const auto logits = [&](auto at) LOCKSTEP_LAMBDA { return at.load(rows.outputs, row); };
  const auto report = [&](float loss, float logits_above_label) LOCKSTEP_LAMBDA {
    if (!team.leads()) return;
    rows.losses.get<float>()[row] = loss;
    rows.scores.get<float>()[row] = logits_above_label < 1 ? 1 : 0;
    if (!op.in_top_five.empty()) op.in_top_five.get<float>()[row] = logits_above_label < 5 ? 1 : 0;
  };
  if (label == kNoLabel) {
    if (!rows.gradient.empty())
      team.each([&](auto at) LOCKSTEP_LAMBDA { at.store(rows.gradient, row, 0.0F); });
    return report(0, 5);
  }
  // Exponentials are relative to the label's logit, so one read of the row gives all sums.
  const float own = team.read(rows.outputs, row, label);
  auto exponentials = empty_sum(team);
  auto logits_above_label = empty_sum(team);
  auto shortfalls = empty_sum(team);
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    const Real lead = logits(at) - own;
    const Real ahead = select(0.0F < lead, 1.0F,
                              select(lead < 0.0F, 0.0F, select(at.past(label) < 0.0F, 1.0F, 0.0F)));
    exponentials = exponentials + at.inside(exp(lead));
    logits_above_label = logits_above_label + at.inside(ahead);
    shortfalls = shortfalls - at.inside(lead);
  });
  float origin = own;
  float total = team.total(exponentials);
  // If the label is very unlikely, redo the sum from the largest logit, which cannot overflow.
  constexpr float kLargestTotal = 1e10F;
  if (!(total < kLargestTotal)) {
    origin = team.largest(logits);
    total = team.sum([&](auto at) LOCKSTEP_LAMBDA { return exp(logits(at) - origin); });
  }
  const float spread = op.smoothing / static_cast<float>(rows.outputs.columns);
  report(logf(total) + (origin - own) + (spread > 0 ? spread * team.total(shortfalls) : 0),
         team.total(logits_above_label));
  if (rows.gradient.empty()) return;
  const float scale = rows.gradient_scale;
  const float share = 1 / total;
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    const Real wanted = select(abs(at.past(label)) < 0.5F, 1 - op.smoothing + spread, spread);
    at.store(rows.gradient, row, (exp(logits(at) - origin) * share - wanted) * scale);
  });
}

template <class Team>
LOCKSTEP_LANES void apply(const DistanceLoss& op, Index row, Team team) {
  const LossRows& rows = op.rows;
  const auto columns = static_cast<float>(rows.outputs.columns);
  const float* targets = op.targets.get<float>(row);
  const auto error_at = [&](auto at) LOCKSTEP_LAMBDA {
    const Real error = at.load(rows.outputs, row) - at.load(targets);
    return op.units.empty() ? error : error * at.load(op.units.get<float>());
  };
  const float score = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    if (op.kind != Distance::kLogistic) return error_at(at) * error_at(at);
    const Real positive = select(0.5F < at.load(targets), 1.0F, 0.0F);
    return select(0.0F < at.load(rows.outputs, row), positive, 1.0F - positive);
  });
  const float size = op.absolute_errors.empty()
                         ? 0
                         : team.sum([&](auto at) LOCKSTEP_LAMBDA { return abs(error_at(at)); });
  // This goes last, since the gradient may overwrite the outputs.
  const float loss = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real output = at.load(rows.outputs, row);
    const Real target = at.load(targets);
    const Real error = output - target;
    const auto with_gradient = [&](Real term, Real gradient) LOCKSTEP_LAMBDA {
      if (!rows.gradient.empty())
        at.store(rows.gradient, row, gradient * (rows.gradient_scale / columns));
      return term;
    };
    if (op.kind == Distance::kSquared) return with_gradient(error * error, 2.0F * error);
    if (op.kind == Distance::kAbsolute) {
      return with_gradient(abs(error),
                           select(error < 0.0F, -1.0F, select(0.0F < error, 1.0F, 0.0F)));
    }
    return with_gradient(
        select(output < 0.0F, 0.0F, output) - output * target + log1p(exp(-abs(output))),
        sigmoid(output) - target);
  });
  if (!team.leads()) return;
  rows.losses.get<float>()[row] = loss / columns;
  rows.scores.get<float>()[row] = score / columns;
  if (!op.absolute_errors.empty()) op.absolute_errors.get<float>()[row] = size / columns;
}
