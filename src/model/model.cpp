#include "src/model/model.h"

#include <map>

#include "ops/error.h"
#include "ops/trace.h"

namespace lockstep {
namespace {

constexpr std::array<Named<LayerFactory>, 12> kLayers{{
    {"batchnorm", make_batchnorm},
    {"dense", make_dense},
    {"dropout", make_dropout},
    {"embedding", make_embedding},
    {"flatten", make_flatten},
    {"gelu", make_gelu},
    {"lstm", make_lstm},
    {"relu", make_relu},
    {"sigmoid", make_sigmoid},
    {"softmax_forest", make_softmax_forest},
    {"softmax_tree", make_softmax_tree},
    {"tanh", make_tanh},
}};

// Keeps every later product of sizes inside 64 bits.
void check_size(const Shape& shape) {
  constexpr double kLargest = 0x1p40;
  if (std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<>()) > kLargest) {
    refuse("an array of shape {} does not fit in memory.", format_shape(shape));
  }
}

}  // namespace

Model::Model(std::string_view text, const Shape& input, Index outputs, ConstIndices token_counts,
             const std::string& prefix) {
  std::map<std::string, int> counts;
  std::vector<Parameter*> parameters;
  for (const LayerSpec& spec : parse_model(text)) {
    Layer* previous = stages_.empty() ? nullptr : stages_.back().layer.get();
    const Shape& shape = previous == nullptr ? input : previous->output_shape();
    Stage stage{.name = fmt::format("{}{}_{}", prefix, spec.kind, ++counts[spec.kind]),
                .input_size = size_of(shape)};
    try {
      if (previous == nullptr && !token_counts.empty() && spec.kind != "embedding")
        refuse("a model of text starts with embedding.");
      if (previous != nullptr && stages_.back().spelled.starts_with("softmax_"))
        refuse("nothing may follow {}.", stages_.back().name);
      LayerArguments arguments(spec, outputs);
      stage.layer = value_in(kLayers, spec.kind)(
          {arguments, shape, stage.name, std::ssize(stages_), token_counts}, previous);
      stage.spelled = arguments.finish();
      check_size(stage.layer->output_shape());
      for (Parameter* parameter : stage.layer->parameters()) {
        check_size(parameter->shape);
        if (parameters.empty()) first_trained_ = stages_.size();
        parameters.push_back(parameter);
      }
    } catch (const Error& error) {
      refuse("--model: layer {}, {}: {}", stages_.size() + 1, printable(spec.text), error.what());
    }
    stages_.push_back(std::move(stage));
  }
  if (parameters.empty()) refuse("--model has nothing to train. End it with dense(outputs).");
  parameters_ = Parameters(std::move(parameters));
}

std::string Model::spelled_out() const {
  std::vector<std::string> layers;
  layers.reserve(stages_.size());
  for (const Stage& stage : stages_) layers.push_back(stage.spelled);
  return join(layers, " ");
}

void Model::set_precision(ops::Precision precision) {
  for (Stage& stage : stages_) stage.layer->set_precision(precision);
}

Index Model::widest_gradient() const {
  Index widest = 0;
  for (size_t i = first_trained_; i < stages_.size(); ++i) {
    widest = std::max(widest, size_of(stages_[i].layer->output_shape()));
  }
  return widest;
}

double Model::activation_bytes(Index samples, bool training) const {
  Index values = training ? std::ssize(gradients_) * widest_gradient() : 0;
  for (const Stage& stage : stages_) {
    if (stage.layer->needs_output()) values += size_of(stage.layer->output_shape());
    values += stage.layer->scratch_of_a_sample();
  }
  return sizeof(float) * static_cast<double>(values) * static_cast<double>(samples);
}

void Model::allocate(Device& device, Stream& stream, const Capacity& capacity) {
  parameters_.allocate(device, stream, capacity.batch);
  allocate_as_part(device, stream, capacity, capacity.batch > 0);
}

void Model::allocate_as_part(Device& device, Stream& stream, const Capacity& capacity,
                             bool training) {
  const Index samples = capacity.samples;
  for (Stage& stage : stages_) {
    stage.layer->allocate(device, stream, capacity);
    if (!stage.layer->needs_output()) continue;
    stage.output = Buffer<float>(device, samples * size_of(stage.layer->output_shape()));
  }
  for (Buffer<float>& gradient : gradients_) {
    gradient = Buffer<float>(device, training ? samples * widest_gradient() : 0);
  }
}

ConstFloats Model::forward(const Pass& pass, ConstFloats inputs) {
  ConstFloats values = inputs;
  for (Stage& stage : stages_) {
    const Index size = stage.layer->needs_output() ? size_of(stage.layer->output_shape()) : 0;
    const TraceSpan span(pass.stream, Activity::kCompute, stage.name, " forward");
    values = stage.layer->forward(pass, values, stage.output.first(pass.samples * size));
    if (pass.probe) pass.probe("the output of " + stage.name, values);
  }
  return values;
}

Floats Model::output_gradient(Index samples) const {
  return gradients_[0].first(samples * size_of(output_shape()));
}

void Model::announce_gradients(const GradientReady& ready) const {
  for (size_t i = stages_.size(); i-- > first_trained_;)
    stages_[i].layer->announce_gradients(ready);
}

ConstFloats Model::backward(const Pass& pass, Floats of_inputs) {
  Floats gradient = output_gradient(pass.samples);
  for (size_t i = stages_.size(); i-- > first_trained_;) {
    const Buffer<float>& spare = gradients_[gradient.data() == gradients_[0].span().data() ? 1 : 0];
    const Floats room =
        i == first_trained_ ? of_inputs : spare.first(pass.samples * stages_[i].input_size);
    const TraceSpan span(pass.stream, Activity::kCompute, stages_[i].name, " backward");
    gradient = stages_[i].layer->backward(pass, gradient, room);
    if (!pass.probe) continue;
    for (const Parameter* parameter : stages_[i].layer->parameters()) {
      if (parameter->role == Parameter::Role::kDense)
        pass.probe("the gradient of " + parameter->name, parameter->gradient);
    }
    pass.probe("the gradient from " + stages_[i].name, gradient);
  }
  return gradient;
}

}  // namespace lockstep
