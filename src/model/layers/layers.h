#pragma once

#include "src/model/layer.h"
#include "src/model/spec.h"

// One factory for each kind of layer that --model can name.
namespace lockstep {

// Uniform values in [-bound, bound] have GPT-2's standard deviation of 0.02.
constexpr float kTransformerBound = 0.035F;

// What a layer is built from.
struct LayerSetup {
  LayerArguments& arguments;
  const Shape& input;  // The shape of one sample.
  std::string name;
  Index number;                    // The layer's index in the model, from 0.
  ConstIndices counts;             // The count of each token, if there is a vocabulary.
  Parameter* embedding = nullptr;  // The table of the model's first layer, if it has one.
};

// One word of --model may expand to several layers. Those with no name take the word's own.
struct NamedLayer {
  std::unique_ptr<Layer> layer;
  std::string name;
  std::string canonical_spec;
};
using Layers = std::vector<NamedLayer>;

inline Layers only(std::unique_ptr<Layer> layer) {
  Layers layers;
  layers.push_back({std::move(layer)});
  return layers;
}

using LayerFactory = Layers (*)(const LayerSetup& setup);

Layers make_attention(const LayerSetup& setup);
Layers make_avgpool(const LayerSetup& setup);
Layers make_batchnorm(const LayerSetup& setup);
Layers make_conv(const LayerSetup& setup);
Layers make_dense(const LayerSetup& setup);
Layers make_dropout(const LayerSetup& setup);
Layers make_embedding(const LayerSetup& setup);
Layers make_flatten(const LayerSetup& setup);
Layers make_geglu(const LayerSetup& setup);
Layers make_gelu(const LayerSetup& setup);
Layers make_leaky_relu(const LayerSetup& setup);
Layers make_rescale(const LayerSetup& setup);
Layers make_globalpool(const LayerSetup& setup);
Layers make_layernorm(const LayerSetup& setup);
Layers make_lstm(const LayerSetup& setup);
Layers make_maxpool(const LayerSetup& setup);
Layers make_positions(const LayerSetup& setup);
Layers make_relu(const LayerSetup& setup);
Layers make_reshape(const LayerSetup& setup);
Layers make_rmsnorm(const LayerSetup& setup);
Layers make_sigmoid(const LayerSetup& setup);
Layers make_softmax_forest(const LayerSetup& setup);
Layers make_softmax_tree(const LayerSetup& setup);
Layers make_swiglu(const LayerSetup& setup);
Layers make_tanh(const LayerSetup& setup);
Layers make_zeropad(const LayerSetup& setup);

// Makes a dense layer that is part of another, such as attention's qkv projection.
NamedLayer make_projection(const std::string& name, const Shape& input, Index units, bool bias,
                           std::vector<Named<Range>> parts = {});

// Passes values through unchanged, under the given shape.
std::unique_ptr<Layer> make_view(Shape shape);

// Applies the epilogue, and adds the residual if its node has one.
std::unique_ptr<Layer> make_pointwise(Shape shape, LayerEpilogue epilogue = {});

// `predictions` counts those of a sample.
std::unique_ptr<Layer> make_loss(LossSettings settings, Index predictions);

// Refuses any shape but (time, features).
void check_sequence(const Shape& input);

// Returns every token's log-probability for one row, after a forward pass with no labels.
std::vector<double> tree_log_probabilities(const Layer& tree, Device& device, Stream& stream,
                                           Index row);

}  // namespace lockstep
