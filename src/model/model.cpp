#include "src/model/model.h"

#include "ops/base/error.h"
#include "ops/base/trace.h"
#include "src/model/layers/layers.h"
#include "src/model/passes/backward_needs.h"
#include "src/model/passes/freezing.h"
#include "src/model/passes/fusion.h"

namespace lockstep {
namespace {

// Each chunk reads the output layer's weights twice and adds to their gradient, which takes many
// rows to pay for. Chunks change the order of that sum, so free memory has no say in their size.
Index chunk_rows_for(const Device& device, Index row_bytes) {
  constexpr Index kUnit = 512;
  const Index bytes = Index{device.is_host() ? 16 : 512}
                      << 20;  // A CPU's should stay in its cache.
  return std::max(kUnit, bytes / row_bytes / kUnit * kUnit);
}

void probe_gradients(const Node& node, const LayerContext& context) {
  for (const Parameter* parameter : node.layer->parameters()) {
    if (parameter->role == Parameter::Role::kDense && !parameter->is_frozen)
      context.pass.probe("the gradient of " + parameter->name, parameter->gradient);
  }
  context.pass.probe("the gradient from " + node.name, context.grad_input);
}

}  // namespace

Model::Model(std::string_view text, const Shape& input, Index outputs, ConstIndices counts,
             const std::string& prefix)
    : graph_(build_graph(text, input, outputs, counts, prefix)),
      predicts_tokens_(!counts.empty() && !graph_.nodes.back().traits().computes_loss) {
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
  for (const Node& node : graph_.nodes)
    std::ranges::copy(node.layer->parameters(), std::back_inserter(parameters));
  parameters_ = Parameters(std::move(parameters));
}

void Model::freeze(const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) freeze_matching(parameters_.all(), pattern);
  lay_out_parameters();
  if (std::ranges::none_of(parameters_.all(), &Parameter::is_trained))
    refuse("--freeze leaves nothing to train.");
}

void Model::add_adapters(const AdapterSettings& settings) {
  if (settings.rank == 0) return;
  for (Parameter* parameter : parameters_.all()) freeze_parameter(*parameter, "--lora");
  lockstep::add_adapters(graph_, settings, has("positions"));
  lay_out_parameters();
}

void Model::freeze_all() {
  for (Parameter* parameter : parameters_.all()) parameter->is_frozen = true;
  lay_out_parameters();
}

void Model::add_loss(LossSettings settings) {
  const Index predictions = size_of(output_shape()) / output_shape().back();
  graph_.nodes.push_back(
      {.name = "loss",
       .layer = make_loss(std::move(settings), predicts_tokens_ ? predictions : 1),
       .input = graph_.output()});
  if (predicts_tokens_) fuse_output_with_loss(graph_);
}

bool Model::has(std::string_view word) const {
  return std::ranges::count(graph_.nodes, word, &Node::word) > 0;
}

bool Model::is_transformer() const {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"", "attention", "dense", "dropout", "embedding", "geglu", "gelu", "layernorm", "positions",
       "relu", "rescale", "residual", "rmsnorm", "sigmoid", "swiglu", "tanh"});
  return predicts_tokens_ && std::ranges::all_of(graph_.nodes, [&](const Node& node) {
           return std::ranges::count(kWords, node.word()) > 0;
         });
}

// A product of the forward pass has one as large for each operand that needs a gradient.
double Model::flops_per_sample() const {
  const std::vector<bool> needs_gradient = find_gradients(graph_);
  double multiply_adds = 0;
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    const Node& node = graph_.nodes[i];
    const Parameter* weight = node.traits().weight;
    const bool trains = weight != nullptr ? weight->is_trained() : needs_gradient[i + 1];
    multiply_adds +=
        node.traits().multiply_adds * (1 + (trains ? 1 : 0) + (needs_gradient[node.input] ? 1 : 0));
  }
  return 2 * multiply_adds;
}

Model::Executable Model::build(Goal goal, const Device& device, const Capacity& capacity) const {
  if (goal != Goal::kInference && capacity.batch == 0) return {};
  const DType type = working_type(precision_);
  // A vocabulary is seldom a round number, and its product is the largest of all.
  const bool pads = predicts_tokens_ && graph_.nodes[graph_.output() - 1].is_dense() &&
                    precision_ != Precision::kFp32;
  Executable built{compile(graph_, {.goal = goal,
                                    .type = type,
                                    .output_type = predicts_tokens_ ? type : DType::kFp32,
                                    .pads_output = pads,
                                    .has_input = !has("embedding"),
                                    .recomputed_blocks = capacity.recomputed_blocks})};
  built.chunk_rows = capacity.chunk_rows.value_or(
      chunk_rows_for(device, output_shape().back() * element_bytes(type)));
  const Index samples =
      goal == Goal::kInference ? capacity.samples : capacity.micro_batch.value_or(capacity.samples);
  built.memory = {built.program, samples, built.chunk_rows};
  return built;
}

Index Model::activation_bytes(const Device& device, const Capacity& capacity) const {
  return std::max(build(Goal::kTraining, device, capacity).memory.bytes,
                  build(Goal::kInference, device, capacity).memory.bytes);
}

void Model::allocate(Device& device, Stream& stream, const Capacity& capacity) {
  parameters_.allocate(device, stream, capacity.batch, working_type(precision_),
                       capacity.partition);
  allocate_layers(device, stream, capacity, Goal::kTraining);
}

void Model::allocate_as_part(Device& device, Stream& stream, const Capacity& capacity) {
  allocate_layers(device, stream, capacity, Goal::kTrainingWithInputGradient);
}

void Model::allocate_layers(Device& device, Stream& stream, const Capacity& capacity,
                            Goal training) {
  training_ = build(training, device, capacity);
  inference_ = build(Goal::kInference, device, capacity);
  activations_ = {device, std::max(training_.memory.bytes, inference_.memory.bytes)};
  for (Node& node : graph_.nodes) node.layer->allocate(device, stream, capacity, precision_);
}

Tensor Model::tensor(const TensorSlot& slot, const Pass& pass) const {
  if (!slot.buffer) return {};
  Tensor own(activations_.span().data() + executable(pass).memory.offsets[*slot.buffer], slot.type,
             pass.rows(slot.rows, graph_.input.front()), slot.columns);
  own.stride += slot.padding;
  own.is_padded = slot.padding > 0;
  if (!pass.chunk) return own;
  return own.row_range(slot.is_chunk ? Range{0, pass.chunk->size()} : *pass.chunk);
}

ConstTensor Model::readable(const TensorSlot& slot, const Pass& pass) const {
  const bool is_callers = !slot.buffer && slot.columns > 0;
  return is_callers ? inputs_.with_columns(slot.columns) : tensor(slot, pass);
}

LayerContext Model::context_of(const Instruction& instruction, const Pass& pass) {
  scratch_.clear();
  for (const TensorSlot& slot : instruction.scratch) scratch_.push_back(tensor(slot, pass));
  const LayerEpilogue& epilogue = graph_.nodes[instruction.node].epilogue;
  const Parameter* bias = epilogue.bias;
  const ConstTensor residual = readable(instruction.residual, pass);
  const bool norm_adds = instruction.sum.buffer.has_value();
  return {
      .pass = pass,
      .tf32 = precision_ == Precision::kTf32,
      .recomputes = instruction.kind == Instruction::Kind::kRecompute,
      .input = readable(instruction.input, pass),
      .output = tensor(instruction.output, pass),
      .scratch = scratch_,
      .epilogue = {bias != nullptr ? bias->values.flat() : Tensor(), epilogue.activation,
                   norm_adds ? ConstTensor() : residual, tensor(instruction.pre_activation, pass)},
      .working_bias =
          bias != nullptr && bias->working.is_16_bit() ? bias->working.flat() : Tensor(),
      .residual = norm_adds ? residual : ConstTensor(),
      .sum = tensor(instruction.sum, pass),
      .grad_output = tensor(instruction.grad_output, pass),
      .grad_input = tensor(instruction.grad_input, pass),
      .accumulate_grad_input = instruction.accumulate_grad_input,
      .grad_bias = bias != nullptr ? bias->gradient.flat() : Tensor()};
}

void Model::run_layer(const Instruction& instruction, const Pass& pass) {
  const Node& node = graph_.nodes[instruction.node];
  const LayerContext context = context_of(instruction, pass);
  if (instruction.kind == Instruction::Kind::kBackward) {
    const TraceSpan span(pass.stream, Activity::kCompute, node.name, " backward");
    node.layer->backward(context);
    if (pass.probe) probe_gradients(node, context);
    return;
  }
  for (const Parameter* parameter : node.layer->parameters())
    parameters_.wait_for_weights(parameter);
  const TraceSpan span(pass.stream, Activity::kCompute, node.name,
                       context.recomputes ? " recompute" : " forward");
  if (pass.watch_input) pass.watch_input(node.name, context.input);
  node.layer->forward(context);
  if (pass.probe) pass.probe("the output of " + node.name, context.output);
}

void Model::run(Range instructions, const Pass& pass) {
  for (const Instruction& next :
       slice(std::span(executable(pass).program.instructions), instructions)) {
    const auto at = [&](const TensorSlot& slot) { return readable(slot, pass); };
    switch (next.kind) {
      case Instruction::Kind::kForward:
      case Instruction::Kind::kRecompute:
      case Instruction::Kind::kBackward: run_layer(next, pass); break;
      case Instruction::Kind::kCopy:
        pass.stream.run(ops::cast(at(next.input), tensor(next.output, pass)));
        break;
      case Instruction::Kind::kAdd:
        pass.stream.run(ops::add(at(next.input), at(next.residual), tensor(next.output, pass)));
        break;
      case Instruction::Kind::kCaller: break;
    }
  }
}

// To the output layer, each chunk is like one more micro-batch.
void Model::run_loss_in_chunks(const Pass& pass) {
  const Executable& own = executable(pass);
  const Index rows =
      pass.rows(size_of(output_shape()) / output_shape().back(), graph_.input.front());
  for_each_piece(rows, own.chunk_rows, [&](Range chunk) {
    Pass part = pass;
    part.chunk = chunk;
    part.accumulate |= chunk.begin > 0;
    if (chunk.end < rows) part.gradient_ready = {};
    run(own.program.loss, part);
  });
}

ConstTensor Model::forward(const Pass& pass, ConstTensor inputs) {
  inputs_ = inputs;
  const Program& program = executable(pass).program;
  check_tensor(!program.instructions.empty(), "a model that was allocated for this kind of pass");
  run({0, program.loss.begin}, pass);
  program.is_chunked ? run_loss_in_chunks(pass) : run(program.loss, pass);
  return readable(program.output, pass);
}

Tensor Model::output_gradient(const Pass& pass) const {
  return tensor(training_.program.output_gradient, pass);
}

ConstTensor Model::backward(const Pass& pass) {
  const Program& program = training_.program;
  run({program.loss.end, std::ssize(program.instructions)}, pass);
  return tensor(program.input_gradient, pass);
}

void Model::announce_gradients(const GradientReady& ready) const {
  for (size_t i = graph_.nodes.size(); i-- > 0;) graph_.nodes[i].layer->announce_gradients(ready);
}

}  // namespace lockstep
