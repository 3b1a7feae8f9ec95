// Ops that need sums over a row. See README.md; needs layers.inl.

template <class Team>
LOCKSTEP_LANES void apply(const SoftmaxLoss& op, Index row, Team team) {
  const float* logits = op.rows.outputs.data() + row * op.rows.columns;
  float* gradient =
      op.rows.gradient.empty() ? nullptr : op.rows.gradient.data() + row * op.rows.columns;
  const Index label = op.labels[row];
  const auto report = [&](float loss, float rivals) LOCKSTEP_LAMBDA {
    if (!team.leads()) return;
    op.rows.losses[row] = loss;
    op.rows.scores[row] = rivals < 1 ? 1 : 0;
    if (!op.in_top_five.empty()) op.in_top_five[row] = rivals < 5 ? 1 : 0;
  };
  if (label == kNoLabel) {
    if (gradient != nullptr) team.each([&](auto at) LOCKSTEP_LAMBDA { at.store(gradient, 0.0F); });
    return report(0, 5);
  }
  const float own = logits[label];
  const float largest = team.largest([&](auto at) LOCKSTEP_LAMBDA { return at.load(logits); });
  // Highway's exp turns a NaN into 0; the product with 0 brings it back.
  const float total = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real shifted = at.load(logits) - largest;
    return exp(shifted) + shifted * 0.0F;
  });
  const float rivals = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real other = at.load(logits);
    return select(own < other, 1.0F,
                  select(other < own, 0.0F, select(at.past(label) < 0.0F, 1.0F, 0.0F)));
  });
  const float spread = op.smoothing / static_cast<float>(op.rows.columns);
  float loss = logf(total) + (1 - op.smoothing) * (largest - own);
  if (spread > 0)
    loss += spread * team.sum([&](auto at) LOCKSTEP_LAMBDA { return largest - at.load(logits); });
  report(loss, rivals);
  if (gradient == nullptr) return;
  const float scale = op.rows.gradient_scale;
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    const Real wanted = select(abs(at.past(label)) < 0.5F, 1 - op.smoothing + spread, spread);
    at.store(gradient, exp(at.load(logits) - largest) * (scale / total) - wanted * scale);
  });
}

template <class Team>
LOCKSTEP_LANES void apply(const DistanceLoss& op, Index row, Team team) {
  const Index start = row * op.rows.columns;
  const auto columns = static_cast<float>(op.rows.columns);
  const float* outputs = op.rows.outputs.data() + start;
  const float* targets = op.targets.data() + start;
  const float loss = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real output = at.load(outputs);
    const Real target = at.load(targets);
    const Real error = output - target;
    const auto with_slope = [&](Real term, Real slope) LOCKSTEP_LAMBDA {
      if (!op.rows.gradient.empty())
        at.store(op.rows.gradient.data() + start, slope * (op.rows.gradient_scale / columns));
      return term;
    };
    if (op.kind == Distance::kSquared) return with_slope(error * error, 2.0F * error);
    if (op.kind == Distance::kAbsolute)
      return with_slope(abs(error), select(error < 0.0F, -1.0F, select(0.0F < error, 1.0F, 0.0F)));
    return with_slope(
        select(output < 0.0F, 0.0F, output) - output * target + log1p(exp(-abs(output))),
        sigmoid(output) - target);
  });
  const auto error_at = [&](auto at) LOCKSTEP_LAMBDA {
    const Real error = at.load(outputs) - at.load(targets);
    return op.units.empty() ? error : error * at.load(op.units.data());
  };
  const float score = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    if (op.kind != Distance::kLogistic) return error_at(at) * error_at(at);
    const Real positive = select(0.5F < at.load(targets), 1.0F, 0.0F);
    return select(0.0F < at.load(outputs), positive, 1.0F - positive);
  });
  const float size = op.absolute_errors.empty()
                         ? 0
                         : team.sum([&](auto at) LOCKSTEP_LAMBDA { return abs(error_at(at)); });
  if (!team.leads()) return;
  op.rows.losses[row] = loss / columns;
  op.rows.scores[row] = score / columns;
  if (!op.absolute_errors.empty()) op.absolute_errors[row] = size / columns;
}

template <class Team>
LOCKSTEP_LANES void apply(const LayerNorm& op, Index row, Team team) {
  const float share = 1.0F / static_cast<float>(op.gain.size());
  const float* x = op.x.data() + row * op.gain.size();
  float* out = op.out.data() + row * op.gain.size();
  float mean = 0;
  float scale = 1;
  const auto normal = [&](auto at) LOCKSTEP_LAMBDA { return (at.load(x) - mean) * scale; };
  if (!op.backward) {
    mean = share * team.sum([&](auto at) LOCKSTEP_LAMBDA { return at.load(x); });
    const float squares =
        team.sum([&](auto at) LOCKSTEP_LAMBDA { return normal(at) * normal(at); });
    scale = 1 / sqrtf(share * squares + op.epsilon);
    if (team.leads()) {
      op.moments[2 * row] = mean;
      op.moments[2 * row + 1] = scale;
    }
    return team.each([&](auto at) LOCKSTEP_LAMBDA {
      const Real scaled = normal(at) * at.load(op.gain.data());
      at.store(out, op.bias.empty() ? scaled : scaled + at.load(op.bias.data()));
    });
  }
  mean = op.moments[2 * row];
  scale = op.moments[2 * row + 1];
  const auto slope = [&](auto at)
                         LOCKSTEP_LAMBDA { return at.load(out) * at.load(op.gain.data()); };
  const float shift = share * team.sum(slope);
  const float stretch =
      share * team.sum([&](auto at) LOCKSTEP_LAMBDA { return slope(at) * normal(at); });
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    at.store(out, (slope(at) - shift - normal(at) * stretch) * scale);
  });
}

template <class Team>
LOCKSTEP_LANES void apply(const AttentionWeights& op, Index row, Team team) {
  float* scores = op.scores.data() + row * op.keys;
  const Index first_hidden = op.causal ? op.queries.begin + row % op.queries.size() + 1 : op.keys;
  const float largest = team.largest([&](auto at) LOCKSTEP_LAMBDA {
    return select(at.past(first_hidden) < 0.0F, at.load(scores), kLowest);
  });
  const float share = 1 / team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real shifted = (at.load(scores) - largest) * op.scale;
    const Real weight = select(at.past(first_hidden) < 0.0F, exp(shifted) + shifted * 0.0F, 0.0F);
    at.store(scores, weight);
    return weight;
  });
  team.each([&](auto at) LOCKSTEP_LAMBDA { at.store(scores, at.load(scores) * share); });
  if (op.slopes.empty()) return;
  float* slopes = op.slopes.data() + row * op.keys;
  const float mean =
      team.sum([&](auto at) LOCKSTEP_LAMBDA { return at.load(scores) * at.load(slopes); });
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    at.store(slopes, at.load(scores) * (at.load(slopes) - mean) * op.scale);
  });
}
