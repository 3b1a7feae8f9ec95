// The layers that are only an epilogue: activations, the residual add, and learnt positions.
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

class PointwiseLayer : public Layer {
 public:
  PointwiseLayer(Shape shape, LayerEpilogue epilogue)
      : Layer({.kind = LayerKind::kPointwise,
               .output = std::move(shape),
               .epilogue = epilogue,
               .may_overwrite_input = true,
               .gradient_storage = GradientStorage::kSame}) {}

  // Each sample is one row, so that the kernel vectorises even if the last axis is short.
  void forward(const LayerContext& context) override {
    const Index size =
        context.pass.segments.empty() ? size_of(output_shape()) : output_shape().back();
    const ops::Epilogue& epilogue = context.epilogue;
    context.run(
        ops::Pointwise{context.input.with_columns(size),
                       context.output.with_columns(size),
                       {epilogue.bias, epilogue.activation, epilogue.residual.with_columns(size),
                        epilogue.pre_activation.with_columns(size)}});
  }

  void backward(const LayerContext& context) override {
    context.epilogue_backward();
    announce_gradients(context.pass.gradient_ready);
  }
};

// Learnt position embeddings. The table's first rows are added as a bias of a whole sample's shape.
class Positions : public PointwiseLayer {
 public:
  Positions(const LayerSetup& setup, Index rows)
      : PointwiseLayer(setup.input, {}),
        table_{.name = setup.name + "/weight",
               .shape = {rows, setup.input.back()},
               .initial_bound = kTransformerBound,
               .unit_shape = {setup.input.back(), 1},
               .is_embedding = true,
               .unused_values = (rows - setup.input.front()) * setup.input.back()} {
    traits_.epilogue.bias = &table_;
    parameters_ = {&table_};
    announced_ = {&table_};
  }

  void forward(const LayerContext& context) override {
    for (const Range rows : context.pass.segments) {
      context.run(ops::Pointwise{context.input.row_range(rows),
                                 context.output.row_range(rows),
                                 {{},
                                  context.epilogue.activation,
                                  table_.values.row_range({0, rows.size()}),
                                  context.epilogue.pre_activation.row_range(rows)}});
    }
    if (!context.pass.segments.empty()) return;
    LayerContext own = context;
    const std::optional<Index> position = context.pass.position;
    own.epilogue.bias = position ? Tensor() : used_part(table_.values);
    if (position)
      own.epilogue.residual =
          table_.values.row_range({*position, *position + context.pass.samples});
    PointwiseLayer::forward(own);
  }

  void backward(const LayerContext& context) override {
    if (!context.pass.segments.empty()) return backward_of_examples(context);
    LayerContext own = context;
    own.grad_bias = used_part(table_.gradient);
    const Tensor unused = table_.gradient.row_range({output_shape().front(), table_.shape.front()});
    if (!unused.empty() && !context.pass.accumulate) context.run(ops::Zero{unused.bytes()});
    PointwiseLayer::backward(own);
  }

 private:
  void backward_of_examples(LayerContext context) const {
    context.grad_bias = {};
    context.epilogue_backward();
    if (!context.pass.accumulate) context.run(ops::Zero{table_.gradient.bytes()});
    for (const Range rows : context.pass.segments) {
      const Tensor sums = table_.gradient.row_range({0, rows.size()});
      context.run(ops::add(context.grad_output.row_range(rows), sums, sums));
    }
    announce_gradients(context.pass.gradient_ready);
  }

  Tensor used_part(const Tensor& table) const {
    return table.row_range({0, output_shape().front()}).flat();
  }

  Parameter table_;
};

Layers make_activation(const LayerSetup& setup, ops::Activation kind) {
  return only(make_pointwise(setup.input, {.activation = kind}));
}

}  // namespace

std::unique_ptr<Layer> make_pointwise(Shape shape, LayerEpilogue epilogue) {
  return std::make_unique<PointwiseLayer>(std::move(shape), epilogue);
}

Layers make_positions(const LayerSetup& setup) {
  check_sequence(setup.input);
  const Index seq_len = setup.input.front();
  const Index most = setup.arguments.optional_size("max");
  if (most > 0 && most < seq_len)
    refuse("it has {}, and a sample has {}.", count_of(most, "position"), with_commas(seq_len));
  return only(std::make_unique<Positions>(setup, std::max(most, seq_len)));
}

Layers make_relu(const LayerSetup& setup) { return make_activation(setup, ops::Activation::kRelu); }

Layers make_tanh(const LayerSetup& setup) { return make_activation(setup, ops::Activation::kTanh); }

Layers make_sigmoid(const LayerSetup& setup) {
  return make_activation(setup, ops::Activation::kSigmoid);
}

Layers make_gelu(const LayerSetup& setup) {
  const bool approximate = setup.arguments.boolean("approx", false);
  return make_activation(setup, approximate ? ops::Activation::kGeluTanh : ops::Activation::kGelu);
}

}  // namespace lockstep
