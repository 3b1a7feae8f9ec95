// What a transformer has of its own: attention, and the positions that it needs to tell order.
#include "ops/error.h"
#include "src/model/layer.h"

namespace lockstep {
namespace {

class Attention : public Layer {
 public:
  Attention(const Shape& shape, Index heads, bool causal)
      : Layer(shape),
        op_{.places = shape[0], .width = shape[1], .heads = heads, .causal = causal} {}

  MemoryUse memory_use() const override { return {.keeps_input = true}; }
  bool sees_ahead() const override { return !op_.causal; }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    op_.qkv = in;
    return run(pass, {}, out);
  }

  Floats backward(const Pass& pass, Floats gradient, Floats spare) override {
    return run(pass, gradient, spare);
  }

 private:
  Floats run(const Pass& pass, ConstFloats slopes, Floats out) {
    op_.slopes = slopes;
    op_.out = out;
    op_.samples = pass.samples;
    op_.precision = precision();
    pass.stream.run(op_);
    return out;
  }

  ops::Attend op_;
};

class Positions : public Layer {
 public:
  explicit Positions(const LayerSetup& setup)
      : Layer(setup.input),
        table_{.name = setup.name + "/weight",
               .shape = setup.input,
               .initial_bound = kTransformerBound,
               .unit_shape = {setup.input.back(), 1},
               .is_sensitive = true} {}

  std::vector<Parameter*> parameters() override { return {&table_}; }
  void announce_gradients(const GradientReady& ready) const override { ready(table_); }
  MemoryUse memory_use() const override {
    return {.may_overwrite_input = true, .gradient_in_place = true};
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    pass.stream.run(
        ops::Activate{ops::Activation::kIdentity, in, table_.values, out, size_of(output_shape())});
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats /*spare*/) override {
    pass.stream.run(ops::ColumnSums{gradient, table_.gradient, pass.accumulate});
    if (pass.gradient_ready) pass.gradient_ready(table_);
    return gradient;
  }

 private:
  Parameter table_;
};

void check_sequence(const Shape& input) {
  if (input.size() != 2)
    refuse("it takes samples of shape [time, features], not {}.", format_shape(input));
}

}  // namespace

std::unique_ptr<Layer> make_attention(const Shape& shape, Index heads, bool causal) {
  check_sequence(shape);
  if (shape[1] % heads != 0) refuse("{} heads do not divide its width of {}.", heads, shape[1]);
  return std::make_unique<Attention>(shape, heads, causal);
}

std::unique_ptr<Layer> make_positions(const LayerSetup& setup, Layer* /*previous*/) {
  check_sequence(setup.input);
  return std::make_unique<Positions>(setup);
}

}  // namespace lockstep
