// The ops of row_ops.h. See README.md; needs layers.inl.

template <class At>
LOCKSTEP_LANES void apply(const GatherRows& op, Index row, At at) {
  at.store(op.out, row, at.load(op.table, op.ids[row]));
}

template <class At>
LOCKSTEP_LANES void apply(const SumRows& op, Index group, At at) {
  const Index row = op.targets.empty() ? group : op.targets[group];
  Real sum = op.targets.empty() ? Real(0.0F) : at.load(op.out, row);
  for (Index i = op.starts[group]; i < op.starts[group + 1]; ++i)
    sum = sum + at.load(op.source, op.members[i]);
  at.store(op.out, row, sum);
}

template <class At>
LOCKSTEP_LANES void apply(const ScaleRows& op, Index row, At at) {
  at.store(op.values, row, at.load(op.values, row) * op.factors.get<float>()[row]);
}

template <class At>
LOCKSTEP_LANES void apply(const LimitColumns& op, Index number, At at) {
  const Index row = op.ids.empty() ? number : op.ids[number];
  float* matrix = op.weights.get<float>(row);
  Real squares = 0.0F;
  for (Index k = 0; k < op.depth; ++k) {
    const Real weight = at.load(matrix + k * op.columns);
    squares = squares + weight * weight;
  }
  const Real factor = select(op.limit < sqrt(squares), op.limit / sqrt(squares), 1.0F);
  for (Index k = 0; k < op.depth; ++k) {
    const Real weight = at.load(matrix + k * op.columns) * factor;
    at.store(matrix + k * op.columns, weight);
    if (!op.working.empty()) at.shifted(k * op.columns).store(op.working, row, weight);
  }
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
      loss += op.visit_losses.get<float>()[visits[tree * op.levels + level]];
    return loss;
  };
  if (visits[0] < 0 || op.gate.empty()) {
    op.losses.get<float>()[row] = visits[0] < 0 ? 0 : path(0);
    for (Index tree = 0; !op.gate_gradient.empty() && tree < op.trees; ++tree)
      op.gate_gradient.write(row, tree, 0);
    return;
  }
  const float* gate = op.gate.get<float>(row);
  const float all = log_sum_exp(op.trees, [&](Index tree) LOCKSTEP_LAMBDA { return gate[tree]; });
  const auto joint = [&](Index tree) LOCKSTEP_LAMBDA { return (gate[tree] - all) - path(tree); };
  const float mixed = log_sum_exp(op.trees, joint);
  op.losses.get<float>()[row] = -mixed;
  for (Index tree = 0; tree < op.trees; ++tree) {
    const float share = expf(joint(tree) - mixed);
    if (op.gate_gradient.empty()) continue;
    op.gate_gradient.write(row, tree, (expf(gate[tree] - all) - share) * op.gradient_scale);
    for (Index level = 0; level < op.levels; ++level)
      op.shares.get<float>()[visits[tree * op.levels + level]] = share;
  }
}
