#include "src/model/layers/rotary.h"

#include <cmath>
#include <numbers>

#include "ops/base/error.h"

namespace lockstep {
namespace {

class RotaryLayer : public Layer {
 public:
  RotaryLayer(const Shape& shape, Index heads, Index head_size, const Rope& rope)
      : Layer({.output = shape,
               .reach = Reach::kRow,
               .may_overwrite_input = true,
               .gradient_storage = GradientStorage::kSame}),
        heads_(heads),
        head_size_(head_size),
        rope_(rope) {}

  // Frequencies and angles are rounded to fp32 as transformers rounds them, which shows at
  // positions in the thousands.
  void allocate(Device& device, Stream& stream, const Capacity& capacity,
                Precision /*precision*/) override {
    const Index positions = std::max(output_shape().front(), capacity.cached_positions);
    angles_ = {device, positions * head_size_};
    if (device.is_meta()) return;
    std::vector<float> table(angles_.size());
    for (Index pair = 0; pair < head_size_ / 2; ++pair) {
      const float frequency = frequency_of(pair);
      for (Index position = 0; position < positions; ++position) {
        const double angle = static_cast<float>(position) * frequency;
        table[position * head_size_ + pair] = static_cast<float>(std::cos(angle));
        table[position * head_size_ + head_size_ / 2 + pair] = static_cast<float>(std::sin(angle));
      }
    }
    stream.copy(table, angles_.span());
    stream.synchronize();
  }

  void forward(const LayerContext& context) override {
    check_tensor(context.input.data == context.output.data, "an output over its input");
    turn(context, context.output, false);
  }
  void backward(const LayerContext& context) override { turn(context, context.grad_output, true); }

 private:
  float frequency_of(Index pair) const {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size_);
    const float plain = 1 / static_cast<float>(std::pow(rope_.theta, double{exponent}));
    if (rope_.factor == 0) return plain;
    if (rope_.context == 0) return plain / static_cast<float>(rope_.factor);
    const double waves = static_cast<double>(rope_.context) * plain / (2 * std::numbers::pi);
    const double kept = std::clamp((waves - rope_.low) / (rope_.high - rope_.low), 0.0, 1.0);
    return static_cast<float>(plain * (kept + (1 - kept) / rope_.factor));
  }

  void turn(const LayerContext& context, const Tensor& qkv, bool backward) const {
    const Pass& pass = context.pass;
    const auto turn_rows = [&](Range rows, Range positions) {
      context.run(ops::Rotary{qkv.block(rows, {0, heads_ * head_size_}),
                              Tensor(angles_.span()).with_columns(head_size_).row_range(positions),
                              backward});
    };
    if (pass.position)
      return turn_rows({0, pass.samples}, {*pass.position, *pass.position + pass.samples});
    pass.for_each_run(output_shape().front(), [&](Range rows, Index length) {
      turn_rows(rows, {0, length});
    });
  }

  Index heads_;
  Index head_size_;
  Rope rope_;
  Buffer<float> angles_;
};

}  // namespace

Rope Rope::from(LayerArguments& arguments) {
  const Rope rope{arguments.optional_number("rope", {.low = 1}),
                  arguments.optional_number("rope_factor", {.low = 1}),
                  arguments.optional_number("rope_low", cli::kPositive),
                  arguments.optional_number("rope_high", cli::kPositive),
                  arguments.optional_size("rope_context")};
  if (rope.factor > 0 && rope.theta == 0) refuse("rope_factor needs rope.");
  const bool scales = rope.low > 0 || rope.high > 0 || rope.context > 0;
  if (scales && (rope.theta == 0 || rope.factor == 0 || rope.low == 0 || rope.context == 0 ||
                 rope.high <= rope.low))
    refuse(
        "Llama 3's scaling needs all of rope, rope_factor, rope_low, rope_high and rope_context, "
        "with rope_high above rope_low.");
  return rope;
}

std::string Rope::canonical_spec() const {
  if (factor == 0) return theta == 0 ? "" : fmt::format(", rope={}", theta);
  if (context == 0) return fmt::format(", rope={}, rope_factor={}", theta, factor);
  return fmt::format(", rope={}, rope_factor={}, rope_low={}, rope_high={}, rope_context={}", theta,
                     factor, low, high, context);
}

std::unique_ptr<Layer> make_rotary(const Shape& shape, Index heads, Index head_size,
                                   const Rope& rope) {
  if (head_size % 2 != 0) refuse("rope needs heads of an even size, not {}.", head_size);
  return std::make_unique<RotaryLayer>(shape, heads, head_size, rope);
}

}  // namespace lockstep
