// The ops of row_ops.h. See README.md; needs layers.inl.

template <class At>
LOCKSTEP_LANES void apply(const GatherRows& op, Index row, At at) {
  at.store(op.out.data() + row * op.width, at.load(op.table.data() + op.ids[row] * op.width));
}

template <class At>
LOCKSTEP_LANES void apply(const SumRows& op, Index group, At at) {
  float* out = op.out.data() + (op.targets.empty() ? group : op.targets[group]) * op.width;
  Real sum = op.targets.empty() ? Real(0.0F) : at.load(out);
  for (Index i = op.starts[group]; i < op.starts[group + 1]; ++i) {
    sum = sum + at.load(op.source.data() + op.members[i] * op.width);
  }
  at.store(out, sum);
}

template <class At>
LOCKSTEP_LANES void apply(const ScaleRows& op, Index row, At at) {
  float* values = op.values.data() + row * op.width;
  at.store(values, at.load(values) * op.factors[row]);
}

template <class At>
LOCKSTEP_LANES void apply(const LimitColumns& op, Index row, At at) {
  float* matrix = op.weights.data() + (op.ids.empty() ? row : op.ids[row]) * op.stride;
  Real squares = 0.0F;
  for (Index k = 0; k < op.depth; ++k) {
    const Real weight = at.load(matrix + k * op.columns);
    squares = squares + weight * weight;
  }
  const Real factor = select(op.limit < sqrt(squares), op.limit / sqrt(squares), 1.0F);
  for (Index k = 0; k < op.depth; ++k)
    at.store(matrix + k * op.columns, at.load(matrix + k * op.columns) * factor);
}

// The log of the sum over trees of exp(term(tree)).
template <class Term>
LOCKSTEP_LANES float log_sum_exp(Index trees, const Term& term) {
  float largest = term(0);
  for (Index tree = 1; tree < trees; ++tree) largest = fmaxf(largest, term(tree));
  float total = 0;
  for (Index tree = 0; tree < trees; ++tree) total += expf(term(tree) - largest);
  return largest + logf(total);
}

template <class At>
LOCKSTEP_LANES void apply(const MixPaths& op, Index row, At /*at*/) {
  const Index* visits = op.visits.data() + row * op.trees * op.levels;
  const auto path = [&](Index tree) LOCKSTEP_LAMBDA {
    float loss = 0;
    for (Index level = 0; level < op.levels; ++level)
      loss += op.visit_losses[visits[tree * op.levels + level]];
    return loss;
  };
  if (visits[0] < 0 || op.gate.empty()) {
    op.losses[row] = visits[0] < 0 ? 0 : path(0);
    for (Index tree = 0; !op.gate.empty() && tree < op.trees; ++tree)
      op.gate_gradient[row * op.trees + tree] = 0;
    return;
  }
  const float* gate = op.gate.data() + row * op.trees;
  const float all = log_sum_exp(op.trees, [&](Index tree) LOCKSTEP_LAMBDA { return gate[tree]; });
  const auto joint = [&](Index tree) LOCKSTEP_LAMBDA { return (gate[tree] - all) - path(tree); };
  const float mixed = log_sum_exp(op.trees, joint);
  op.losses[row] = -mixed;
  for (Index tree = 0; tree < op.trees; ++tree) {
    const float share = expf(joint(tree) - mixed);
    op.gate_gradient[row * op.trees + tree] = (expf(gate[tree] - all) - share) * op.gradient_scale;
    for (Index level = 0; level < op.levels; ++level)
      op.shares[visits[tree * op.levels + level]] = share;
  }
}

template <class At>
LOCKSTEP_LANES void apply(const LstmStep& op, Index row, At at) {
  const Index own = row * op.units;
  float* gates = op.gates.data() + 4 * own;
  float* along = op.along.data() + row * op.along_step;
  const auto gate = [&](Index number) LOCKSTEP_LAMBDA {
    const Index start = number * op.units;
    if (op.backward) return at.load(gates + start);
    const Real sum =
        (at.load(along + start) + at.load(op.bias.data() + start)) + at.load(gates + start);
    const Real value = number == 2 ? activation(Activation::kTanh, sum) : sigmoid(sum);
    at.store(gates + start, value);
    return value;
  };
  const Real input = gate(0);
  const Real forget = gate(1);
  const Real candidate = gate(2);
  const Real output = gate(3);
  const Real before = at.load(op.cell_before.data() + own);
  const Real cell = forget * before + input * candidate;
  const Real squashed = activation(Activation::kTanh, cell);
  if (!op.backward) {
    at.store(op.cell.data() + own, cell);
    at.store(op.hidden.data() + own, output * squashed);
    if (!op.outputs.empty()) at.store(op.outputs.data() + row * op.output_step, output * squashed);
    return;
  }
  Real of_hidden = at.load(op.hidden.data() + own);
  if (!op.outputs.empty())
    of_hidden = of_hidden + at.load(op.outputs.data() + row * op.output_step);
  const Real of_cell =
      at.load(op.cell_gradient.data() + own) + of_hidden * output * (1.0F - squashed * squashed);
  at.store(op.cell_gradient.data() + own, of_cell * forget);
  const auto put = [&](Index number, Real gradient) LOCKSTEP_LAMBDA {
    at.store(gates + number * op.units, gradient);
    at.store(along + number * op.units, gradient);
  };
  put(0, of_cell * candidate * input * (1.0F - input));
  put(1, of_cell * before * forget * (1.0F - forget));
  put(2, of_cell * input * (1.0F - candidate * candidate));
  put(3, of_hidden * squashed * output * (1.0F - output));
}

template <class At>
LOCKSTEP_LANES void apply(const BatchNorm& op, Index row, At at) {
  using Stage = BatchNorm::Stage;
  float* out = op.out.data() + row * op.columns;
  if (op.stage < Stage::kMoments) {
    const Real scale = at.load(op.moments.data() + op.columns);
    const Real gain = at.load(op.gain.data());
    const Real normal =
        (at.load(op.x.data() + row * op.columns) - at.load(op.moments.data())) * scale;
    if (op.stage == Stage::kNormalize)
      return at.store(out, activation(op.activation, gain * normal + at.load(op.bias.data())));
    Real gradient = at.load(out);
    if (!op.gradient_sums.empty()) {
      gradient = gradient - (at.load(op.gradient_sums.data()) +
                             normal * at.load(op.gradient_sums.data() + op.columns)) *
                                (1 / op.count);
    }
    return at.store(out, gradient * gain * scale);
  }
  const Real mean = at.load(op.sums.data()) / op.count;
  const Real variance = at.load(op.sums.data() + op.columns) / op.count;
  if (op.stage == Stage::kReport) {
    const Real shift = mean - at.load(op.running.data());
    at.store(out, at.load(out) + shift * op.count);
    return at.store(out + op.columns,
                    at.load(out + op.columns) + (variance + shift * shift) * op.count);
  }
  if (op.stage == Stage::kTrack) {
    at.store(out, at.load(out) + op.momentum * mean);
    if (op.count < 2) return;  // One value says nothing about a variance.
    const Real spread = (variance - mean * mean) * (op.count / (op.count - 1));
    return at.store(out + op.columns, (1.0F - op.momentum) * at.load(out + op.columns) +
                                          op.momentum * select(spread < 0.0F, 0.0F, spread));
  }
  at.store(out, mean);
  at.store(out + op.columns, 1.0F / sqrt(variance + op.epsilon));
}
