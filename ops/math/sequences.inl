// The ops of sequence_ops.h. See README.md; needs layers.inl.

// `seen` for the keys that a query may see, and `hidden` for the others.
template <class At>
LOCKSTEP_LANES Real masked(At at, Index first_hidden, Index window, Real seen, float hidden) {
  const Real causal = select(at.past(first_hidden) < 0.0F, seen, hidden);
  return window == 0 ? causal : select(at.past(first_hidden - window) < 0.0F, hidden, causal);
}

template <class Team>
LOCKSTEP_LANES void apply(const AttentionSoftmax& op, Index row, Team team) {
  const Index queries = op.log_sum_exp.columns;
  const Index first_hidden = op.causal ? op.first_query + row % queries + 1 : op.scores.columns;
  float* scores = op.scores.get<float>(row);
  float* log_sum_exp = op.log_sum_exp.get<float>(row / queries) + row % queries;
  const auto weigh = [&](auto at, float origin) LOCKSTEP_LAMBDA {
    const Real weight =
        masked(at, first_hidden, op.window, exp(at.load(scores) * op.scale - origin), 0.0F);
    at.store(scores, weight);
    return weight;
  };
  if (op.grad_scores.empty()) {
    const float largest = op.scale * team.largest([&](auto at) LOCKSTEP_LAMBDA {
      return masked(at, first_hidden, op.window, at.load(scores), kLowest);
    });
    const float total = team.sum([&](auto at) LOCKSTEP_LAMBDA { return weigh(at, largest); });
    if (team.leads()) *log_sum_exp = largest + logf(total);
    const float share = 1 / total;
    return team.each([&](auto at)
                         LOCKSTEP_LAMBDA { at.store(op.weights, row, at.load(scores) * share); });
  }
  const float* grad_weights = op.grad_weights.get<float>(row);
  const float saved = *log_sum_exp;
  const float mean =
      team.sum([&](auto at) LOCKSTEP_LAMBDA { return weigh(at, saved) * at.load(grad_weights); });
  team.each([&](auto at) LOCKSTEP_LAMBDA {
    const Real weight = at.load(scores);
    at.store(op.weights, row, weight);
    at.store(op.grad_scores, row, weight * (at.load(grad_weights) - mean) * op.scale);
  });
}

template <class At>
LOCKSTEP_LANES void apply(const Rotary& op, Index row, At at) {
  const Index half = op.angles.columns / 2;
  const float* angles = op.angles.get<float>(row % op.angles.rows);
  const Real cosine = at.load(angles);
  const Real sine = at.load(angles + half) * (op.backward ? -1.0F : 1.0F);
  for (Index start = 0; start < op.values.columns; start += 2 * half) {
    const At first = at.shifted(start);
    const At second = at.shifted(start + half);
    const Real x = first.load(op.values, row);
    const Real y = second.load(op.values, row);
    first.store(op.values, row, x * cosine - y * sine);
    second.store(op.values, row, y * cosine + x * sine);
  }
}

template <class At>
LOCKSTEP_LANES void apply(const AppendToCache& op, Index number, At /*at*/) {
  const Index position = number / op.cache.rows;
  const Index feature = number % op.cache.rows;
  op.cache.write(feature, position, op.keys_and_values.read(position, feature));
}

// A row is one head at one position. The vectors run along the text.
template <class Team>
LOCKSTEP_LANES void apply(const CachedAttention& op, Index row, Team team) {
  const Index heads = op.queries.columns / op.head_size;
  const Index kv_heads = op.cache.rows / (2 * op.head_size);
  const Index query = row / heads;
  const Index first = row % heads * op.head_size;
  const Index first_key = row % heads / (heads / kv_heads) * op.head_size;
  const Index first_hidden = op.cache.columns - op.queries.rows + query + 1;
  const float scale = 1 / sqrtf(static_cast<float>(op.head_size));
  float* scores = op.scores.get<float>(row);
  for (Index i = 0; i < op.head_size; ++i) {
    const float factor = scale * op.queries.read(query, first + i);
    team.each([&](auto at) LOCKSTEP_LAMBDA {
      const Real term = at.load(op.cache, first_key + i) * factor;
      at.store(scores, i == 0 ? term : at.load(scores) + term);
    });
  }
  const float largest = team.largest([&](auto at) LOCKSTEP_LAMBDA {
    return masked(at, first_hidden, op.window, at.load(scores), kLowest);
  });
  const float total = team.sum([&](auto at) LOCKSTEP_LAMBDA {
    const Real weight = masked(at, first_hidden, op.window, exp(at.load(scores) - largest), 0.0F);
    at.store(scores, weight);
    return weight;
  });
  for (Index i = 0; i < op.head_size; ++i) {
    const float sum = team.sum([&](auto at) LOCKSTEP_LAMBDA {
      return at.load(scores) * at.load(op.cache, op.cache.rows / 2 + first_key + i);
    });
    if (team.leads()) op.out.write(query, first + i, sum / total);
  }
}

template <class At>
LOCKSTEP_LANES void apply(const LstmCell& op, Index row, At at) {
  const auto gate = [&](Index number, Activation kind) LOCKSTEP_LAMBDA {
    const At own = at.shifted(number * op.cell.columns);
    const Real value =
        activation(kind, (own.load(op.from_input, row) + own.load(op.bias.get<float>())) +
                             own.load(op.gates, row));
    own.store(op.gates, row, value);
    return value;
  };
  const Real input = gate(0, Activation::kSigmoid);
  const Real forget = gate(1, Activation::kSigmoid);
  const Real candidate = gate(2, Activation::kTanh);
  const Real output = gate(3, Activation::kSigmoid);
  const Real cell = forget * at.load(op.cell_before.get<float>(row)) + input * candidate;
  const Real hidden = output * activation(Activation::kTanh, cell);
  at.store(op.cell.get<float>(row), cell);
  at.store(op.hidden, row, hidden);
  if (!op.output.empty()) at.store(op.output, row, hidden);
}

template <class At>
LOCKSTEP_LANES void apply(const LstmCellBackward& op, Index row, At at) {
  const auto gate = [&](Index number) LOCKSTEP_LAMBDA {
    return at.shifted(number * op.cell.columns).load(op.gates, row);
  };
  const Real input = gate(0);
  const Real forget = gate(1);
  const Real candidate = gate(2);
  const Real output = gate(3);
  const Real before = at.load(op.cell_before.get<float>(row));
  const Real squashed = activation(Activation::kTanh, at.load(op.cell.get<float>(row)));
  Real of_hidden = at.load(op.grad_hidden.get<float>(row));
  if (!op.grad_output.empty()) of_hidden = of_hidden + at.load(op.grad_output, row);
  float* grad_cell = op.grad_cell.get<float>(row);
  const Real of_cell = at.load(grad_cell) + of_hidden * output * (1.0F - squashed * squashed);
  at.store(grad_cell, of_cell * forget);
  const auto put = [&](Index number, Real gradient) LOCKSTEP_LAMBDA {
    const At own = at.shifted(number * op.cell.columns);
    own.store(op.gates, row, gradient);
    own.store(op.grad_from_input, row, gradient);
  };
  put(0, of_cell * candidate * input * (1.0F - input));
  put(1, of_cell * before * forget * (1.0F - forget));
  put(2, of_cell * input * (1.0F - candidate * candidate));
  put(3, of_hidden * squashed * output * (1.0F - output));
}
