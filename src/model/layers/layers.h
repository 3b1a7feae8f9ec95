#pragma once

#include "src/model/layer.h"
#include "src/model/spec.h"

// The factory of each word of the model language.
namespace lockstep {

// Uniform values within this have GPT-2's deviation of 0.02.
constexpr float kTransformerBound = 0.035F;

// What a layer is built from.
struct LayerSetup {
  LayerArguments& arguments;
  const Shape& input;  // Of one sample.
  std::string name;
  Index number;                    // Its place in the model. 0 for the first layer.
  ConstIndices counts;             // Of each token of the vocabulary, if there is one.
  Parameter* embedding = nullptr;  // The table of the model's first layer, if it has one.
};

// A word may stand for several layers in a row. Those with no name take the word's own.
struct NamedLayer {
  std::unique_ptr<Layer> layer;
  std::string name;
  std::string spelled;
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
Layers make_gelu(const LayerSetup& setup);
Layers make_globalpool(const LayerSetup& setup);
Layers make_layernorm(const LayerSetup& setup);
Layers make_lstm(const LayerSetup& setup);
Layers make_maxpool(const LayerSetup& setup);
Layers make_positions(const LayerSetup& setup);
Layers make_relu(const LayerSetup& setup);
Layers make_reshape(const LayerSetup& setup);
Layers make_sigmoid(const LayerSetup& setup);
Layers make_softmax_forest(const LayerSetup& setup);
Layers make_softmax_tree(const LayerSetup& setup);
Layers make_tanh(const LayerSetup& setup);

// A dense layer that is a part of another.
NamedLayer make_projection(const std::string& name, const Shape& input, Index units, bool bias);

// Passes values through unchanged, under the given shape.
std::unique_ptr<Layer> make_view(Shape shape);

// Applies the epilogue, and adds the residual if its node has one.
std::unique_ptr<Layer> make_pointwise(Shape shape, LayerEpilogue epilogue = {});

// Refuses any shape but (time, features).
void check_sequence(const Shape& input);

// Of each token at one row, after a softmax tree's forward pass with no labels.
std::vector<double> tree_log_probabilities(const Layer& tree, Device& device, Stream& stream,
                                           Index row);

}  // namespace lockstep
