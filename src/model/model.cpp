#include "src/model/model.h"

#include "ops/base/error.h"
#include "ops/base/trace.h"
#include "src/model/passes/freezing.h"
#include "src/model/passes/fusion.h"

namespace lockstep {

Model::Model(std::string_view text, const Shape& input, Index outputs, ConstIndices counts,
             const std::string& prefix)
    : graph_(build_graph(text, input, outputs, counts, prefix)),
      predicts_tokens_(!counts.empty() && !has("softmax_tree") && !has("softmax_forest")) {
  lay_out_parameters();
  if (parameters_.all().empty())
    refuse("--model has nothing to train. End it with dense(outputs).");
  if (const Node& head = graph_.last_weighted(); head.is(LayerKind::kProduct)) {
    for (Parameter* parameter : head.layer->parameters()) parameter->is_hidden_matrix = false;
  }
  fuse(graph_);
}

void Model::lay_out_parameters() {
  std::vector<Parameter*> parameters;
  first_trained_ = graph_.nodes.size();
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    for (Parameter* parameter : graph_.nodes[i].layer->parameters()) {
      parameters.push_back(parameter);
      if (!parameter->is_frozen && parameter->role != Parameter::Role::kStatistics)
        first_trained_ = std::min(first_trained_, i);
    }
  }
  parameters_ = Parameters(std::move(parameters));
}

void Model::freeze(const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) freeze_matching(parameters_.all(), pattern);
  lay_out_parameters();
  if (first_trained_ == graph_.nodes.size()) refuse("--freeze leaves nothing to train.");
}

bool Model::has(std::string_view word) const {
  return std::ranges::count(graph_.nodes, word, &Node::word) > 0;
}

// A product of the forward pass has one as large for each operand that needs a gradient.
double Model::flops_per_sample() const {
  double multiply_adds = 0;
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    const Node& node = graph_.nodes[i];
    const std::vector<Parameter*>& own = node.layer->parameters();
    // A product with no weight of its own is tied to the embedding.
    const Parameter& weight =
        own.empty() || own.front()->shape.size() < 2 ? *parameters_.all().front() : *own.front();
    const bool is_frozen = i < first_trained_ || (node.is(LayerKind::kProduct) && weight.is_frozen);
    multiply_adds += node.traits().multiply_adds *
                     (1 + (is_frozen ? 0 : 1) + (node.input < first_gradient(true) ? 0 : 1));
  }
  return 2 * multiply_adds;
}

ValueId Model::first_gradient(bool training) const {
  return (training ? first_trained_ : graph_.output()) + 1;
}

MemoryPlan Model::plan_memory(ValueId first_gradient) const {
  const DType type = working_type(precision_);
  // A vocabulary is seldom a round number, and its product is the largest of all.
  const Node& last = graph_.nodes.back();
  const bool ends_in_dense = last.is(LayerKind::kProduct) && last.traits().reach == Reach::kRow;
  return {graph_,
          {.type = type,
           .output_type = predicts_tokens_ ? type : DType::kFp32,
           .pads_output = predicts_tokens_ && ends_in_dense && precision_ != Precision::kFp32,
           .has_input = !has("embedding"),
           .first_gradient = first_gradient}};
}

double Model::activation_bytes(Index samples, bool training, bool shared) const {
  const MemoryPlan plan = plan_memory(first_gradient(training));
  Index bytes = shared ? plan.bytes : plan.unshared_bytes;
  for (const Node& node : graph_.nodes) bytes += node.traits().own_bytes;
  return static_cast<double>(bytes) * static_cast<double>(samples);
}

void Model::allocate(Device& device, Stream& stream, const Capacity& capacity) {
  parameters_.allocate(device, stream, capacity.batch, working_type(precision_));
  allocate_layers(device, stream, capacity, first_gradient(capacity.batch > 0));
}

void Model::allocate_as_part(Device& device, Stream& stream, const Capacity& capacity) {
  allocate_layers(device, stream, capacity, 0);
}

void Model::allocate_layers(Device& device, Stream& stream, const Capacity& capacity,
                            ValueId first) {
  most_samples_ = capacity.samples;
  plan_ = plan_memory(first);
  activations_ = {device, most_samples_ * plan_.bytes};
  for (Node& node : graph_.nodes) node.layer->allocate(device, stream, capacity, precision_);
}

void Model::without_activations(Device& device, const std::function<void()>& work) {
  const Index bytes = std::exchange(activations_, {}).size();
  work();
  activations_ = {device, bytes};
}

Tensor Model::tensor(const MemoryPlan::Slot& slot, Index samples) const {
  if (!slot.buffer) return {};
  Tensor own(activations_.span().data() + plan_.offsets[*slot.buffer] * most_samples_, slot.type,
             samples * slot.rows, slot.columns);
  own.stride += slot.padding;
  own.is_padded = slot.padding > 0;
  return own;
}

ConstTensor Model::value(ValueId id, Index samples) const {
  const MemoryPlan::Slot& slot = plan_.values[id];
  return slot.buffer ? tensor(slot, samples) : inputs_.with_columns(slot.columns);
}

LayerContext Model::context_of(size_t node, const Pass& pass) {
  const Node& own = graph_.nodes[node];
  const MemoryPlan::NodePlan& places = plan_.nodes[node];
  scratch_.clear();
  for (const MemoryPlan::Slot& slot : places.scratch)
    scratch_.push_back(tensor(slot, pass.samples));
  const Parameter* bias = own.epilogue.bias;
  return {.pass = pass,
          .tf32 = precision_ == Precision::kTf32,
          .input = value(own.input, pass.samples),
          .output = tensor(plan_.values[node + 1], pass.samples),
          .scratch = scratch_,
          .epilogue = {bias != nullptr ? bias->values.flat() : Tensor(), own.epilogue.activation,
                       own.residual ? value(*own.residual, pass.samples) : ConstTensor(),
                       pass.training ? tensor(places.pre_activation, pass.samples) : Tensor()},
          .working_bias =
              bias != nullptr && bias->working.is_16_bit() ? bias->working.flat() : Tensor(),
          .grad_output = tensor(places.grad_output, pass.samples),
          .grad_input = tensor(places.grad_input, pass.samples),
          .accumulate_grad_input = places.accumulate_grad_input,
          .grad_bias = bias != nullptr ? bias->gradient.flat() : Tensor()};
}

ConstTensor Model::forward(const Pass& pass, ConstTensor inputs) {
  inputs_ = inputs;
  if (const Tensor narrow = tensor(plan_.values[0], pass.samples); !narrow.empty())
    pass.stream.run(ops::cast(inputs, narrow));
  const Node* waiting_add = nullptr;
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    const Node& node = graph_.nodes[i];
    if (node.done_by) waiting_add = &node;
    if (node.done_by || node.is(LayerKind::kView)) continue;
    const TraceSpan span(pass.stream, Activity::kCompute, node.name, " forward");
    LayerContext context = context_of(i, pass);
    if (pass.watch_input) pass.watch_input(node.name, context.input);
    if (const Node* add = std::exchange(waiting_add, nullptr)) {
      const Index width = context.input.columns;
      context.sum = tensor(plan_.values[node.input], pass.samples);
      context.input = value(add->input, pass.samples).with_columns(width);
      context.residual = value(add->residual.value_or(0), pass.samples).with_columns(width);
    }
    node.layer->forward(context);
    if (pass.probe) pass.probe("the output of " + node.name, context.output);
  }
  return value(graph_.output(), pass.samples);
}

void Model::announce_gradients(const GradientReady& ready) const {
  for (size_t i = graph_.nodes.size(); i-- > first_trained_;)
    graph_.nodes[i].layer->announce_gradients(ready);
}

ConstTensor Model::backward(const Pass& pass) {
  const auto at = [&](const MemoryPlan::Slot& slot) { return tensor(slot, pass.samples); };
  for (size_t i = graph_.nodes.size(); i-- > 0 && plan_.nodes[i].grad_output.buffer;) {
    const Node& node = graph_.nodes[i];
    const MemoryPlan::NodePlan& places = plan_.nodes[i];
    if (node.is(LayerKind::kView) && places.sums.empty()) continue;
    const TraceSpan span(pass.stream, Activity::kCompute, node.name, " backward");
    const LayerContext context = context_of(i, pass);
    if (places.shared_gradient.buffer)
      context.run(ops::cast(at(places.shared_gradient), context.grad_output));
    node.layer->backward(context);
    if (pass.probe) probe_gradients(node, context);
    for (const MemoryPlan::Sum& sum : places.sums)
      context.run(ops::add(at(sum.left), at(sum.right), at(sum.out)));
  }
  return at(plan_.input_gradient);
}

void Model::probe_gradients(const Node& node, const LayerContext& context) {
  for (const Parameter* parameter : node.layer->parameters()) {
    if (parameter->role == Parameter::Role::kDense && !parameter->is_frozen)
      context.pass.probe("the gradient of " + parameter->name, parameter->gradient);
  }
  context.pass.probe("the gradient from " + node.name, context.grad_input);
}

}  // namespace lockstep
