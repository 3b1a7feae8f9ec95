// The optimizers' rules. See README.md.

// Stores decay * old + fresh in `state` and returns it.
template <class At>
LOCKSTEP_LANES Real blend(At at, Floats state, float decay, Real fresh) {
  const Real blended = decay * at.load(state.data()) + fresh;
  at.store(state.data(), blended);
  return blended;
}

// `factor` is gradient_factor(op).
template <class At>
LOCKSTEP_LANES void update(const Update& op, float factor, At at) {
  Real weight = at.load(op.weights.data());
  Real gradient = at.load(op.gradient.data()) * factor;
  if (op.clip_value > 0) {
    gradient = select(gradient < -op.clip_value, -op.clip_value,
                      select(op.clip_value < gradient, op.clip_value, gradient));
  }
  if (op.rule == UpdateRule::kAdamW) {
    weight = weight * (1.0F - op.rate * op.decay);
  } else if (op.decay != 0) {
    gradient = gradient + op.decay * weight;
  }

  Real step = gradient;
  switch (op.rule) {
    case UpdateRule::kSgd:
      if (!op.first.empty()) step = blend(at, op.first, op.beta1, gradient);
      break;
    case UpdateRule::kAdam:
    case UpdateRule::kAdamW: {
      const Real mean = blend(at, op.first, op.beta1, (1.0F - op.beta1) * gradient);
      const Real square = blend(at, op.second, op.beta2, (1.0F - op.beta2) * gradient * gradient);
      step = mean * op.first_correction / (sqrt(square * op.second_correction) + op.epsilon);
      break;
    }
    case UpdateRule::kAdagrad:
      step = gradient / sqrt(blend(at, op.first, 1.0F, gradient * gradient) + op.epsilon);
      break;
  }
  at.store(op.weights.data(), weight - op.rate * step);
}
