// The optimizers' rules. See README.md.

// Stores decay * old + fresh in `state` and returns it.
template <class At>
LOCKSTEP_LANES Real blend(At at, float* state, float decay, Real fresh) {
  const Real blended = decay * at.load(state) + fresh;
  at.store(state, blended);
  return blended;
}

// A zero or a NaN is returned as it is.
LOCKSTEP_LANES Real sign_of(Real x) { return select(x < 0.0F, -1.0F, select(0.0F < x, 1.0F, x)); }

template <class Op, class At>
LOCKSTEP_LANES Real clipped_gradient(const Op& op, float factor, Index start, At at) {
  const Real gradient = at.load(op.gradient.template get<float>() + start) * factor;
  if (op.clip_value == 0) return gradient;
  return select(gradient < -op.clip_value, -op.clip_value,
                select(op.clip_value < gradient, op.clip_value, gradient));
}

// Lion's direction, whose sign is the step. With equal betas it is Signum's.
template <class Op, class At>
LOCKSTEP_LANES Real direction(const Op& op, Real gradient, const float* momentum, float* next,
                              At at) {
  const Real old = at.load(momentum);
  at.store(next, op.beta2 * old + (1.0F - op.beta2) * gradient);
  return op.beta1 * old + (1.0F - op.beta1) * gradient;
}

template <class At>
LOCKSTEP_LANES void update(const MomentumDirection& op, GradientFactors factors, Index /*row*/,
                           Index /*width*/, At at) {
  at.store(op.gradient.get<float>(),
           direction(op, clipped_gradient(op, factors.value, 0, at), op.momentum.get<float>(),
                     op.next_momentum.get<float>(), at));
}

template <class At>
LOCKSTEP_LANES void update(const Update& op, GradientFactors factors, Index row, Index width,
                           At at) {
  const Index start = op.ids.empty() ? 0 : op.ids[row] * width;
  Real weight = at.load(op.weights.get<float>() + start);
  Real gradient = clipped_gradient(op, factors.value, row * width, at);
  if (op.rule == UpdateRule::kAdamW || op.rule == UpdateRule::kSignum ||
      op.rule == UpdateRule::kLion) {
    weight = weight * (1.0F - op.rate * op.decay);
  } else if (op.decay != 0) {
    gradient = gradient + op.decay * weight;
  }

  Real step = gradient;
  switch (op.rule) {
    case UpdateRule::kSgd:
      if (!op.first.empty()) step = blend(at, op.first.get<float>() + start, op.beta1, gradient);
      break;
    case UpdateRule::kMuon: break;
    case UpdateRule::kAdam:
    case UpdateRule::kAdamW: {
      const Real mean =
          blend(at, op.first.get<float>() + start, op.beta1, (1.0F - op.beta1) * gradient);
      const Real square = blend(at, op.second.get<float>() + start, op.beta2,
                                (1.0F - op.beta2) * factors.square * gradient * gradient);
      step = mean * op.first_correction / (sqrt(square * op.second_correction) + op.epsilon);
      break;
    }
    case UpdateRule::kAdagrad:
      step = gradient /
             sqrt(blend(at, op.first.get<float>() + start, 1.0F, gradient * gradient) + op.epsilon);
      break;
    case UpdateRule::kSignum:
    case UpdateRule::kLion:
      if (!op.first.empty())
        step = direction(op, gradient, op.first.get<float>() + start, op.first.get<float>() + start,
                         at);
      step = sign_of(step);
      break;
  }
  weight = weight - op.rate * step;
  at.store(op.weights.get<float>() + start, weight);
  if (!op.working.empty()) at.shifted(start).store(op.working, 0, weight);
}
