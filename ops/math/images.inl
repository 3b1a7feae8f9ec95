// The ops of image_ops.h. See README.md; needs layers.inl.

// Some pixels along one side of an image. With 32 bits, it takes half the registers of a Range.
struct Stretch {
  constexpr Stretch(Range range)
      : begin(static_cast<int>(range.begin)), end(static_cast<int>(range.end)) {}
  constexpr int size() const { return end - begin; }
  constexpr bool contains(Index index) const { return index >= begin && index < end; }

  int begin;
  int end;
};

// An input or output pixel, with the pixels on the other side that share a window with it.
struct Pixel {
  Index row;     // Counted through all samples.
  Index others;  // The first pixel of the other image.
  int y;
  int x;
  Stretch ys;
  Stretch xs;
};

LOCKSTEP_LANES Pixel pixel_at(const Window& window, Index row, bool of_input) {
  const Index width = of_input ? window.across.in : window.across.out;
  const Index height = of_input ? window.down.in : window.down.out;
  const Index line = row / width;
  const Index sample = line / height;
  const auto y = static_cast<int>(line - sample * height);
  const auto x = static_cast<int>(row - line * width);
  if (of_input) {
    return {row, sample * window.pixels_out(), y,
            x,   window.down.outputs_of(y),    window.across.outputs_of(x)};
  }
  return {row, sample * window.pixels_in(), y,
          x,   window.down.inputs_of(y),    window.across.inputs_of(x)};
}

LOCKSTEP_LANES Index tap_of(const Window& window, Index in_y, Index in_x, Index out_y,
                            Index out_x) {
  return (in_y - window.down.start_of(out_y)) * window.across.size + in_x -
         window.across.start_of(out_x);
}

LOCKSTEP_LANES Pixel place_of(const Pool& op, Index row) {
  return pixel_at(op.window, row, op.backward && !op.scatters());
}

template <bool kBackward, bool kMeans, class At>
LOCKSTEP_LANES void pool(const Pool& op, const Pixel& pixel, At at) {
  const Window& window = op.window;
  Real result = kMeans || kBackward ? 0.0F : kLowest;
  Real choice = 0.0F;
  for (int y = pixel.ys.begin; y < pixel.ys.end; ++y) {
    for (int x = pixel.xs.begin; x < pixel.xs.end; ++x) {
      const Index other = pixel.others + y * (kBackward ? window.across.out : window.across.in) + x;
      const Real value = at.load(op.in, other);
      if (kBackward && kMeans) {
        result = result + value / static_cast<float>(window.down.inputs_of(y).size() *
                                                     window.across.inputs_of(x).size());
      } else if (kBackward) {
        const auto tap = static_cast<float>(tap_of(window, pixel.y, pixel.x, y, x));
        result = result + select(abs(at.load(op.choices, other) - tap) < 0.5F, value, 0.0F);
      } else if (kMeans) {
        result = result + value;
      } else {
        choice = select(result < value, static_cast<float>(tap_of(window, y, x, pixel.y, pixel.x)),
                        choice);
        result = larger(result, value) + value * 0.0F;  // The product keeps a NaN.
      }
    }
  }
  if (!kBackward && kMeans) result = result / static_cast<float>(pixel.ys.size() * pixel.xs.size());
  if (!kBackward && !kMeans) at.store(op.choices, pixel.row, choice);
  if (kBackward) return at.store(op.out, pixel.row, result);
  store_result(op.epilogue, op.out, pixel.row, at, result);
}

template <class At>
LOCKSTEP_LANES void scatter(const Pool& op, const Pixel& pixel, At at) {
  const Real gradient = at.load(op.in, pixel.row);
  Real taps_left = at.load(op.choices, pixel.row);
  for (int y = pixel.ys.begin; y < pixel.ys.end; ++y) {
    for (int x = pixel.xs.begin; x < pixel.xs.end; ++x) {
      at.store(op.out, pixel.others + y * op.window.across.in + x,
               select(abs(taps_left) < 0.5F, gradient, 0.0F));
      taps_left = taps_left - 1.0F;
    }
  }
}

template <class At>
LOCKSTEP_LANES void apply(const Pool& op, const Pixel& pixel, At at) {
  if (op.scatters()) return scatter(op, pixel, at);
  if (op.choices.empty())
    return op.backward ? pool<true, true>(op, pixel, at) : pool<false, true>(op, pixel, at);
  op.backward ? pool<true, false>(op, pixel, at) : pool<false, false>(op, pixel, at);
}

template <class At>
LOCKSTEP_LANES void apply(const Patches& op, Index row, At at) {
  const Window& window = op.window;
  if (!op.backward) {
    const Pixel pixel = pixel_at(window, op.pixels.begin + row / window.taps(), false);
    const Index tap = row % window.taps();
    const Index y = window.down.start_of(pixel.y) + tap / window.across.size;
    const Index x = window.across.start_of(pixel.x) + tap % window.across.size;
    Real value = 0.0F;
    if (pixel.ys.contains(y) && pixel.xs.contains(x))
      value = at.load(op.in, pixel.others + y * window.across.in + x);
    return at.shifted(tap * window.channels).store(op.out, row / window.taps(), value);
  }
  const Pixel pixel = pixel_at(window, op.samples().begin * window.pixels_in() + row, true);
  Real sum = at.load(op.out, pixel.row);
  for (int y = pixel.ys.begin; y < pixel.ys.end; ++y) {
    for (int x = pixel.xs.begin; x < pixel.xs.end; ++x) {
      const Index output = pixel.others + y * window.across.out + x;
      if (!op.pixels.contains(output)) continue;
      sum = sum + at.shifted(tap_of(window, pixel.y, pixel.x, y, x) * window.channels)
                      .load(op.in, output - op.pixels.begin);
    }
  }
  at.store(op.out, pixel.row, sum);
}
