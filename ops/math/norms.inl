// The ops of norm_ops.h. See README.md; needs layers.inl.

template <class Team>
LOCKSTEP_LANES void apply(const RowSquares& op, Index row, Team team) {
  const float squares = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real value = at.load(op.values, row);
    return value * value;
  });
  if (team.leads()) op.out.get<float>()[row] = squares;
}

template <class Team>
LOCKSTEP_LANES void apply(const LayerNorm& op, Index row, Team team) {
  if (!op.sum.empty()) {
    team.each([&](auto at) LOCKSTEP_LAMBDA {
      at.store(op.sum, row, at.load(op.in, row) + at.load(op.residual, row));
    });
  }
  // The sum is read back from the cache, so that both passes see it rounded alike.
  const ConstTensor x = op.sum.empty() ? op.in : ConstTensor(op.sum);
  const float share = 1.0F / static_cast<float>(x.columns);
  const float mean =
      !op.centers ? 0 : share * team.sum([&](auto at) LOCKSTEP_LAMBDA { return at.load(x, row); });
  const float squares = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real deviation = at.load(x, row) - mean;
    return deviation * deviation;
  });
  const float scale = 1 / sqrtf(share * squares + op.epsilon);
  if (team.leads()) {
    op.moments.get<float>(row)[0] = mean;
    op.moments.get<float>(row)[1] = scale;
  }
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    const Real scaled = (at.load(x, row) - mean) * scale * at.load(op.gain.get<float>());
    at.store(op.out, row, op.bias.empty() ? scaled : scaled + at.load(op.bias.get<float>()));
  });
}

template <class At>
LOCKSTEP_LANES Real normal_in_row(const ConstTensor& x, const ConstTensor& moments, Index row,
                                  At at) {
  return (at.load(x, row) - moments.get<float>(row)[0]) * moments.get<float>(row)[1];
}

template <class Team>
LOCKSTEP_LANES void apply(const LayerNormBackward& op, Index row, Team team) {
  const float share = 1.0F / static_cast<float>(op.x.columns);
  const float scale = op.moments.get<float>(row)[1];
  const auto normal = [&](auto at)
                          LOCKSTEP_LAMBDA { return normal_in_row(op.x, op.moments, row, at); };
  const auto grad_normal = [&](auto at) LOCKSTEP_LAMBDA {
    return at.load(op.grad_output, row) * at.load(op.gain.get<float>());
  };
  const float shift = op.centers ? share * team.sum(grad_normal) : 0;
  const float stretch =
      share * team.sum([&](auto at) LOCKSTEP_LAMBDA { return grad_normal(at) * normal(at); });
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    const Real gradient = (grad_normal(at) - shift - normal(at) * stretch) * scale;
    at.store(op.grad_input, row, op.accumulate ? gradient + at.load(op.grad_input, row) : gradient);
  });
}

template <class At>
LOCKSTEP_LANES Terms terms(const LayerNormParameterGradients& op, Index row, At at) {
  const Real gradient = at.load(op.grad_output, row);
  return {gradient * normal_in_row(op.x, op.moments, row, at), gradient};
}

template <class At>
LOCKSTEP_LANES Terms terms(const BatchNormSums& op, Index row, At at) {
  const Real deviation = at.load(op.x, row) - at.load(op.x, 0);
  return {deviation, deviation * deviation};
}

template <class At>
LOCKSTEP_LANES void apply(const BatchNormMoments& op, Index /*row*/, At at) {
  Real mean = at.load(op.running.get<float>(0));
  Real variance = at.load(op.running.get<float>(1));
  if (!op.sums.empty()) {
    const auto count = static_cast<float>(op.x.rows);
    const Real from_first = at.load(op.sums.get<float>(0)) / count;
    const Real spread = at.load(op.sums.get<float>(1)) / count - from_first * from_first;
    const Real own_mean = at.load(op.x, 0) + from_first;
    const Real own_variance = select(spread < 0.0F, 0.0F, spread);
    const Real shift = own_mean - mean;
    const auto report = [&](float* totals, Real own) LOCKSTEP_LAMBDA {
      at.store(totals, (op.accumulate ? at.load(totals) : Real(0.0F)) + own);
    };
    report(op.report.get<float>(0), shift * count);
    report(op.report.get<float>(1), (own_variance + shift * shift) * count);
    if (count > 1) {
      mean = own_mean;
      variance = own_variance;
    }
  }
  at.store(op.moments.get<float>(0), mean);
  at.store(op.moments.get<float>(1), 1.0F / sqrt(variance + op.epsilon));
}

template <class At>
LOCKSTEP_LANES Real normal_in_column(const ConstTensor& x, const ConstTensor& moments, Index row,
                                     At at) {
  return (at.load(x, row) - at.load(moments.get<float>(0))) * at.load(moments.get<float>(1));
}

template <class At>
LOCKSTEP_LANES void apply(const BatchNorm& op, Index row, At at) {
  store_result(op.epilogue, op.out, row, at,
               at.load(op.gain.get<float>()) * normal_in_column(op.x, op.moments, row, at));
}

template <class At>
LOCKSTEP_LANES Terms terms(const BatchNormGradientSums& op, Index row, At at) {
  const Real normal = normal_in_column(op.x, op.moments, row, at);
  const Real gradient = apply(op.activation, row, at);
  return {gradient, gradient * normal};
}

template <class At>
LOCKSTEP_LANES void apply(const BatchNormBackward& op, Index row, At at) {
  Real gradient = at.load(op.grad_output, row);
  if (!op.grad_bias.empty()) {
    gradient = gradient -
               (at.load(op.grad_bias.get<float>()) +
                normal_in_column(op.x, op.moments, row, at) * at.load(op.grad_gain.get<float>())) *
                   (1 / static_cast<float>(op.x.rows));
  }
  at.store(op.grad_input, row,
           gradient * at.load(op.gain.get<float>()) * at.load(op.moments.get<float>(1)));
}

template <class At>
LOCKSTEP_LANES void apply(const TrackStatistics& op, Index /*row*/, At at) {
  float* means = op.running.get<float>(0);
  float* variances = op.running.get<float>(1);
  const Real shift = at.load(op.report.get<float>(0)) / op.count;
  at.store(means, at.load(means) + op.momentum * shift);
  if (op.count < 2) return;  // One value says nothing about a variance.
  const Real spread =
      (at.load(op.report.get<float>(1)) / op.count - shift * shift) * (op.count / (op.count - 1));
  at.store(variances, (1.0F - op.momentum) * at.load(variances) +
                          op.momentum * select(spread < 0.0F, 0.0F, spread));
}
