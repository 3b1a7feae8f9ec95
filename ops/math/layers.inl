// The ops of layer_ops.h. See README.md.

// Returns the `row` argument of `apply`. An overload can precompute more, once for each row.
template <class Chosen>
LOCKSTEP_LANES Index place_of(const Chosen& /*op*/, Index row) {
  return row;
}

// Starts a running sum for `team.total`. An overload can give one that takes fewer registers.
template <class Team>
LOCKSTEP_LANES Real empty_sum(Team /*team*/) {
  return 0.0F;
}

// a / b, for a divisor of at least 1. An overload may be two units off in the last place.
template <class Values>
LOCKSTEP_LANES Values quotient(Values a, Values b) {
  return a / b;
}

LOCKSTEP_LANES Real sigmoid(Real x) {
  const Real small = exp(-abs(x));  // Cannot overflow.
  return quotient(select(x < 0.0F, small, 1.0F), 1.0F + small);
}

// The standard normal distribution function, to 1e-7 (Abramowitz and Stegun, 7.1.26).
LOCKSTEP_LANES Real normal_cdf(Real x) {
  const Real t = quotient(Real(1.0F), 1.0F + 0.23164189F * abs(x));
  const Real series =
      0.254829592F +
      t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
  const Real tail = 0.5F * t * series * exp(-0.5F * x * x);
  return select(x < 0.0F, tail, 1.0F - tail);
}

// The tanh form of GELU is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.5957691216F;
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

LOCKSTEP_LANES Real gelu_gate(Real x) { return sigmoid(x * (kGeluLinear + kGeluCubic * x * x)); }

// Every activation propagates a NaN, so that the trainer sees it.
LOCKSTEP_LANES Real activation(Activation kind, Real x) {
  switch (kind) {
    case Activation::kIdentity: break;
    case Activation::kRelu: return select(x < 0.0F, 0.0F, x);
    case Activation::kTanh:
      return select(abs(x) < 10.0F, tanh(x), select(0.0F < x, 1.0F, select(x < 0.0F, -1.0F, x)));
    case Activation::kSigmoid: return sigmoid(x);
    case Activation::kGelu: return x * normal_cdf(x);
    case Activation::kGeluTanh: return x * gelu_gate(x);
  }
  return x;
}

LOCKSTEP_LANES Real derivative(Activation kind, Real saved) {
  switch (kind) {
    case Activation::kIdentity: break;
    case Activation::kRelu: return select(0.0F < saved, 1.0F, 0.0F);
    case Activation::kTanh: return 1.0F - saved * saved;
    case Activation::kSigmoid: return saved * (1.0F - saved);
    case Activation::kGelu:
      return normal_cdf(saved) + 0.3989422804F * saved * exp(-0.5F * saved * saved);
    case Activation::kGeluTanh: {
      const Real gate = gelu_gate(saved);
      return gate + saved * gate * (1.0F - gate) * (kGeluLinear + 3 * kGeluCubic * saved * saved);
    }
  }
  return 1.0F;
}

// How every op with an epilogue stores a result.
template <class At>
LOCKSTEP_LANES void store_result(const Epilogue& epilogue, const Tensor& out, Index row, At at,
                                 Real x) {
  if (!epilogue.bias.empty()) x = x + at.load(epilogue.bias.get<float>());
  if (!epilogue.residual.empty()) x = x + at.load(epilogue.residual, row);
  if (!epilogue.pre_activation.empty()) at.store(epilogue.pre_activation, row, x);
  at.store(out, row, activation(epilogue.activation, x));
}

template <class At>
LOCKSTEP_LANES void apply(const Pointwise& op, Index row, At at) {
  store_result(op.epilogue, op.out, row, at, at.load(op.in, row));
}

// Stores the gradient of the activation's input, and returns it.
template <class At>
LOCKSTEP_LANES Real apply(const ActivationBackward& op, Index row, At at) {
  if (op.kind == Activation::kIdentity) return at.load(op.gradient, row);
  const Real of_output = at.load(op.gradient, row);
  const Real gradient = of_output * derivative(op.kind, at.load(op.saved, row));
  at.store(op.gradient, row, gradient);
  return gradient;
}

template <class At>
LOCKSTEP_LANES void apply(const PiecewiseLinear& op, Index row, At at) {
  const Real value = at.load(op.in, row);
  Real result = value * op.slope;
  if (!op.sign.empty())
    result = select(0.0F < at.load(op.sign, row), result, value * op.other_slope);
  at.store(op.out, row, result + op.offset);
}

template <class At>
LOCKSTEP_LANES void apply(const SwiGlu& op, Index row, At at) {
  const Real gate = at.load(op.in, row);
  const Real up = at.shifted(op.out.columns).load(op.in, row);
  at.store(
      op.out, row,
      gate * sigmoid(op.is_gelu ? gate * (kGeluLinear + kGeluCubic * gate * gate) : gate) * up);
}

template <class At>
LOCKSTEP_LANES void apply(const SwiGluBackward& op, Index row, At at) {
  const At up = at.shifted(op.grad_output.columns);
  const Real gate = at.load(op.in, row);
  const Real factor = up.load(op.in, row);
  const Real grad_output = at.load(op.grad_output, row);
  const Real open = sigmoid(op.is_gelu ? gate * (kGeluLinear + kGeluCubic * gate * gate) : gate);
  const Real rise = op.is_gelu ? gate * (kGeluLinear + 3 * kGeluCubic * gate * gate) : gate;
  const Real gradient = grad_output * open;
  at.store(op.grad_input, row, gradient * factor * (1.0F + rise * (1.0F - open)));
  up.store(op.grad_input, row, gradient * gate);
}

template <class At>
LOCKSTEP_LANES void apply(const Axpby& op, Index row, At at) {
  constexpr float kLeastNorm = 1e-7F;
  const float norm =
      op.squares == nullptr ? 1 : fmaxf(sqrtf(static_cast<float>(op.squares[row])), kLeastNorm);
  Real result = at.load(op.x, row) * (op.alpha / norm);
  if (!op.y.empty()) result = result + op.beta * at.load(op.y, row);
  at.store(op.out, row, result);
  if (!op.copy.empty()) at.store(op.copy, row, result);
}

// What one row adds to the totals of its columns.
struct Terms {
  Real first;
  Real second = 0.0F;
};

template <class At>
LOCKSTEP_LANES Terms terms(const ColumnSums& op, Index row, At at) {
  return {at.load(op.matrix, row)};
}

template <class At>
LOCKSTEP_LANES Terms terms(const EpilogueBackward& op, Index row, At at) {
  return {apply(op.activation, row, at)};
}

// A 32-bit mixer with the constants that Chris Wellons found; 64-bit products are slow in vectors.
LOCKSTEP_LANES Word scramble(Word x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

template <class At>
LOCKSTEP_LANES void apply(const Dropout& op, Index row, At at) {
  const std::uint64_t row_key = op.key.bits(op.first_row + row);
  const Word random = scramble(scramble(at.indices() ^ static_cast<std::uint32_t>(row_key)) ^
                               static_cast<std::uint32_t>(row_key >> 32));
  const Real kept = at.load(op.in, row) * (1.0F / (1.0F - op.rate));
  at.store(op.out, row, select(to_real(random >> 8) < op.rate * 0x1p24F, 0.0F, kept));
}
