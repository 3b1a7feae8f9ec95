#include "src/convert/keras/weights.h"

#include <map>

namespace lockstep {
namespace {

constexpr std::array<Named<std::string_view>, 6> kKerasClasses{
    {{"batchnorm", "batch_normalization"},
     {"conv", "conv2d"},
     {"dense", "dense"},
     {"embedding", "embedding"},
     {"layernorm", "layer_normalization"},
     {"lstm", "lstm"}}};

// Fills in the gain or bias that Keras left out, and stacks the running mean and variance.
void complete(std::vector<io::NamedArray>& weights, const Node& node,
              const KerasModel::Weighted& described) {
  const std::vector<Parameter*>& parameters = node.layer->parameters();
  for (size_t i = 0; i < parameters.size() && i <= weights.size(); ++i) {
    const bool is_gain = parameters[i]->name.ends_with("/gain");
    if (is_gain ? described.has_gain
                : described.has_bias || !parameters[i]->name.ends_with("/bias"))
      continue;
    weights.insert(weights.begin() + static_cast<Index>(i),
                   {"", parameters[i]->shape,
                    std::vector<float>(size_of(parameters[i]->shape), is_gain ? 1 : 0)});
  }
  if (described.is_1d && !weights.empty() && weights[0].shape.size() == 3)
    weights[0].shape.insert(weights[0].shape.begin() + 1, 1);
  if (node.word() != "batchnorm" || weights.size() != 4 || weights[2].shape != weights[3].shape)
    return;
  weights[2].shape.insert(weights[2].shape.begin(), 2);
  std::ranges::copy(weights[3].values, std::back_inserter(weights[2].values));
  weights.pop_back();
}

template <class Arrays, class ShapeOf>
std::string shapes_of(const Arrays& arrays, const ShapeOf& shape_of) {
  std::vector<std::string> shapes;
  shapes.reserve(arrays.size());
  for (const auto& array : arrays) shapes.push_back(format_shape(std::invoke(shape_of, array)));
  return join(shapes, ", ");
}

}  // namespace

std::vector<io::NamedArray> match_keras_weights(
    io::KerasFile file, const Model& model, const std::vector<KerasModel::Weighted>& described) {
  std::vector<io::NamedArray> arrays;
  std::map<std::string_view, int> counts;
  size_t number = 0;
  for (const Node& node : model.nodes()) {
    const std::vector<Parameter*>& parameters = node.layer->parameters();
    if (parameters.empty()) continue;
    const KerasModel::Weighted own =
        described.empty() ? KerasModel::Weighted() : described.at(number++);
    const auto* keras_class =
        std::ranges::find(kKerasClasses, node.word(), &Named<std::string_view>::name);
    if (keras_class == kKerasClasses.end())
      refuse("Keras has no weights for a layer such as {}.", node.name);
    const std::string_view class_name = own.is_1d ? "conv1d" : keras_class->value;
    const Index before = described.empty() ? counts[class_name]++ : own.number_in_class;
    const std::string key = !file.is_named_by_class ? own.name
                            : before == 0           ? std::string(class_name)
                                                    : fmt::format("{}_{}", class_name, before);
    auto layer = key.empty() ? file.layers.begin()
                             : std::ranges::find(file.layers, key, &io::KerasFile::Layer::name);
    std::vector<io::NamedArray> weights =
        layer == file.layers.end() ? std::vector<io::NamedArray>() : std::move(layer->weights);
    complete(weights, node, own);
    if (weights.empty()) refuse("{} has no weights for {}.", file.name, node.name);
    const std::string found = shapes_of(weights, &io::NamedArray::shape);
    if (const std::string needed = shapes_of(parameters, &Parameter::shape); found != needed) {
      refuse(R"({}: the layer "{}" has weights of {}, and {} needs {}.)", file.name,
             printable(layer == file.layers.end() ? key : layer->name), printable(found), node.name,
             needed);
    }
    for (size_t i = 0; i < weights.size(); ++i)
      arrays.push_back(
          {"model/" + parameters[i]->name, parameters[i]->shape, std::move(weights[i].values)});
    if (layer != file.layers.end()) file.layers.erase(layer);
  }
  if (!file.layers.empty())
    refuse(R"({}: the model has no place for the weights of the layer "{}".)", file.name,
           printable(file.layers.front().name));
  return arrays;
}

}  // namespace lockstep
