// Dense layers and convolutions.
#include <cmath>

#include "ops/base/error.h"
#include "src/model/layers/layers.h"
#include "src/model/window.h"

namespace lockstep {
namespace {

// A dense layer is a window of one pixel, and every axis but the last counts as pixels.
class Linear : public Layer {
 public:
  // With a tied table, the weight is that matrix, transposed.
  Linear(const std::string& name, const Shape& output, const ops::Window& window, Shape weight,
         bool has_bias, const Parameter* tied = nullptr)
      : Layer({.kind = LayerKind::kProduct,
               .output = output,
               .reach = is_one_pixel(window) ? Reach::kRow : Reach::kWindow,
               .window = window,
               .keeps_input = true,
               .can_accumulate = true}),
        weight_{name + "/weight", std::move(weight)},
        bias_{name + "/bias", {output.back()}} {
    check_size(output);
    check_size(weight_.shape);
    weight_.initial_bound = 1 / std::sqrt(static_cast<float>(window.patch()));
    weight_.is_hidden_matrix = weight_.is_operand = true;
    traits_.wants_16_bits = weight_.shape.size() > 2;  // A convolution.
    traits_.weight = tied != nullptr ? tied : &weight_;
    traits_.multiply_adds =
        static_cast<double>(size_of(output)) * static_cast<double>(window.patch());
    if (tied == nullptr) {
      parameters_ = {&weight_};
      announced_ = {&weight_};
    }
    if (has_bias) {
      parameters_.push_back(&bias_);
      traits_.epilogue.bias = &bias_;
    }
  }

  void name_parts(std::vector<Named<Range>> parts) { traits_.parts = std::move(parts); }

  void forward(const LayerContext& context) override {
    if (!is_one_pixel(traits_.window)) return context.run(convolution(context, Kind::kForward));
    context.multiply({.left = {input(context)},
                      .right = weight(false),
                      .out = context.output,
                      .epilogue = context.epilogue,
                      .working_bias = context.working_bias});
  }

  void backward(const LayerContext& context) override {
    context.epilogue_backward();
    find_weight_gradient(context);
    announce_gradients(context.pass.gradient_ready);
    if (context.grad_input.empty()) return;
    if (!is_one_pixel(traits_.window))
      return context.run(convolution(context, Kind::kInputGradient));
    context.multiply({{context.grad_output},
                      weight(true),
                      context.grad_input.with_columns(traits_.window.channels),
                      context.accumulate_grad_input});
  }

 private:
  using Kind = ops::Convolve::Kind;

  // A 1x1 convolution that keeps every pixel is just a matrix product.
  static bool is_one_pixel(const ops::Window& window) {
    return window.taps() == 1 && window.pixels_in() == window.pixels_out();
  }

  bool is_tied() const { return traits_.weight != &weight_; }

  // An image of two axes has one channel.
  ConstTensor input(const LayerContext& context) const {
    return context.input.with_columns(traits_.window.channels);
  }

  ops::Operand weight(bool transposed) const {
    return traits_.weight->operand(transposed != is_tied());
  }

  void find_weight_gradient(const LayerContext& context) const {
    if (traits_.weight->is_frozen) return;
    const bool accumulate = context.pass.accumulate;
    if (!is_one_pixel(traits_.window)) {
      context.run(convolution(context, Kind::kWeightGradient));
    } else if (is_tied()) {
      context.multiply(
          {{context.grad_output, true}, {input(context)}, traits_.weight->gradient, accumulate});
    } else {
      context.multiply(
          {{input(context), true}, {context.grad_output}, weight_.gradient, accumulate});
    }
  }

  ops::Convolve convolution(const LayerContext& context, Kind kind) const {
    ops::Convolve op{.kind = kind,
                     .window = traits_.window,
                     .images = input(context),
                     .weights = weight_.working,
                     .grad_output = context.grad_output,
                     .tf32 = context.tf32,
                     .weights_version = weight_.version};
    if (kind == Kind::kForward) {
      op.out = context.output;
      op.epilogue = context.epilogue;
    } else if (kind == Kind::kInputGradient) {
      op.out = context.grad_input.with_columns(traits_.window.channels);
      op.accumulate = context.accumulate_grad_input;
    } else {
      op.out = weight_.gradient;
      op.accumulate = context.pass.accumulate;
    }
    return op;
  }

  Parameter weight_;
  Parameter bias_;
};

std::unique_ptr<Linear> dense_layer(const std::string& name, const Shape& input, Index units,
                                    bool bias, const Parameter* tied = nullptr) {
  return std::make_unique<Linear>(name, with_last_axis(input, units),
                                  ops::Window{.channels = input.back()}, Shape{input.back(), units},
                                  bias, tied);
}

// Gives the embedding a dense gradient, which the tied layer writes and the embedding adds to.
const Parameter* share_embedding(const LayerSetup& setup, Index units) {
  Parameter* table = setup.embedding;
  if (table == nullptr || table->role != Parameter::Role::kTable)
    refuse("tied needs a model that starts with embedding, and can be used once.");
  if (table->shape != Shape{units, setup.input.back()}) {
    refuse("to share the embedding's weights it must turn {} values into {}, not {} into {}.",
           table->shape[1], table->shape[0], setup.input.back(), units);
  }
  table->role = Parameter::Role::kDense;
  table->initial_bound = kTransformerBound;
  table->is_embedding = true;
  return table;
}

}  // namespace

NamedLayer make_projection(const std::string& name, const Shape& input, Index units, bool bias,
                           std::vector<Named<Range>> parts) {
  std::unique_ptr<Linear> layer = dense_layer(name, input, units, bias);
  layer->name_parts(std::move(parts));
  return {std::move(layer), name, fmt::format("dense({}, bias={})", units, bias)};
}

Layers make_dense(const LayerSetup& setup) {
  const Index units = setup.arguments.size("units");
  const bool bias = setup.arguments.boolean("bias", true);
  const Parameter* tied = setup.arguments.option("tied") ? share_embedding(setup, units) : nullptr;
  return only(dense_layer(setup.name, setup.input, units, bias, tied));
}

Layers make_conv(const LayerSetup& setup) {
  const Index filters = setup.arguments.size("channels");
  const ops::Window window = window_of(setup, false);
  return only(std::make_unique<Linear>(
      setup.name, Shape{window.down.out, window.across.out, filters}, window,
      Shape{window.down.size, window.across.size, window.channels, filters},
      setup.arguments.boolean("bias", true)));
}

}  // namespace lockstep
