#include "src/model/model.h"

#include "ops/error.h"
#include "ops/trace.h"

namespace lockstep {

Model::Model(std::string_view text, const Shape& input, Index outputs, ConstIndices token_counts,
             const std::string& prefix) {
  BuiltStages built = build_stages(text, input, outputs, token_counts, prefix);
  stages_ = std::move(built.stages);
  spelled_ = std::move(built.spelled);
  std::vector<Parameter*> parameters;
  for (size_t i = 0; i < stages_.size(); ++i) {
    if (parameters.empty()) first_trained_ = i;
    std::ranges::copy(stages_[i].layer->parameters(), std::back_inserter(parameters));
  }
  if (parameters.empty()) refuse("--model has nothing to train. End it with dense(outputs).");
  parameters_ = Parameters(std::move(parameters));
}

bool Model::has(std::string_view kind) const {
  return std::ranges::any_of(stages_, [&](const Stage& stage) { return stage.kind() == kind; });
}

void Model::set_precision(ops::Precision precision) {
  for (Stage& stage : stages_) stage.layer->set_precision(precision);
}

MemoryPlan Model::plan_memory(bool training) const {
  return {stages_, training ? first_trained_ : stages_.size()};
}

double Model::activation_bytes(Index samples, bool training, bool shared) const {
  const MemoryPlan plan = plan_memory(training);
  Index values = shared ? plan.size : plan.unshared_size;
  for (const Stage& stage : stages_) values += stage.layer->scratch_of_a_sample();
  return sizeof(float) * static_cast<double>(values) * static_cast<double>(samples);
}

void Model::allocate(Device& device, Stream& stream, const Capacity& capacity) {
  parameters_.allocate(device, stream, capacity.batch);
  allocate_as_part(device, stream, capacity, capacity.batch > 0);
}

void Model::allocate_as_part(Device& device, Stream& stream, const Capacity& capacity,
                             bool training) {
  most_samples_ = capacity.samples;
  plan_ = plan_memory(training);
  activations_ = {device, most_samples_ * plan_.size};
  for (Stage& stage : stages_) stage.layer->allocate(device, stream, capacity);
}

Floats Model::room(Range place, Index samples) const {
  return activations_.span().subspan(place.begin * most_samples_, place.size() * samples);
}

ConstFloats Model::forward(const Pass& pass, ConstFloats inputs) {
  ConstFloats values = inputs;
  for (size_t i = 0; i < stages_.size(); ++i) {
    const Stage& stage = stages_[i];
    const Floats out = room(plan_.of_stage[i].output, pass.samples);
    const TraceSpan span(pass.stream, Activity::kCompute, stage.name, " forward");
    if (pass.watch_input) pass.watch_input(stage.name, values);
    switch (stage.wiring) {
      case Stage::Wiring::kLayer: values = stage.layer->forward(pass, values, out); break;
      case Stage::Wiring::kFork: values_aside_.push_back(values); continue;
      case Stage::Wiring::kSwap: std::swap(values, values_aside_.back()); continue;
      case Stage::Wiring::kJoin:
        pass.stream.run(ops::Add{values, values_aside_.back(), out});
        values_aside_.pop_back();
        values = out;
    }
    if (pass.probe) pass.probe("the output of " + stage.name, values);
  }
  return values;
}

void Model::announce_gradients(const GradientReady& ready) const {
  for (size_t i = stages_.size(); i-- > first_trained_;)
    stages_[i].layer->announce_gradients(ready);
}

ConstFloats Model::backward(const Pass& pass, Floats of_inputs) {
  Floats gradient = output_gradient(pass.samples);
  gradients_aside_.clear();
  for (size_t i = stages_.size(); i-- > first_trained_;) {
    const Stage& stage = stages_[i];
    const Floats spare =
        i == first_trained_ ? of_inputs : room(plan_.of_stage[i].input_gradient, pass.samples);
    const TraceSpan span(pass.stream, Activity::kCompute, stage.name, " backward");
    switch (stage.wiring) {
      case Stage::Wiring::kLayer: gradient = stage.layer->backward(pass, gradient, spare); break;
      case Stage::Wiring::kJoin:
        pass.stream.copy(gradient, gradients_aside_.emplace_back(spare));
        break;
      case Stage::Wiring::kSwap: std::swap(gradient, gradients_aside_.back()); break;
      case Stage::Wiring::kFork:
        pass.stream.run(ops::Add{gradient, gradients_aside_.back(), gradient});
        gradients_aside_.pop_back();
    }
    if (!pass.probe) continue;
    for (const Parameter* parameter : stage.layer->parameters()) {
      if (parameter->role == Parameter::Role::kDense)
        pass.probe("the gradient of " + parameter->name, parameter->gradient);
    }
    pass.probe("the gradient from " + stage.name, gradient);
  }
  return gradient;
}

}  // namespace lockstep
