#include "src/model/program.h"

#include <utility>

#include "src/model/passes/backward_needs.h"

namespace lockstep {
namespace {

class Compiler {
 public:
  using Goal = CompileOptions::Goal;
  using Kind = Instruction::Kind;

  Compiler(const Graph& graph, const CompileOptions& options)
      : graph_(graph),
        options_(options),
        trains_(options.goal != Goal::kInference),
        needs_gradient_(
            trains_ ? find_gradients(graph, options.goal == Goal::kTrainingWithInputGradient)
                    : std::vector<bool>(graph.nodes.size() + 1)),
        values_(graph.output() + 1),
        gradients_(graph.output() + 1),
        last_forward_(graph.output()) {
    program_.is_chunked = graph.nodes[graph.output() - 1].done_by == graph.output();
  }

  Program compile() && {
    const size_t before_loss = graph_.output() - (program_.is_chunked ? 1 : 0);
    take_input();
    std::vector<size_t> nodes(before_loss);
    std::iota(nodes.begin(), nodes.end(), 0);
    add_forward_pass(Kind::kForward, {0, before_loss}, nodes);
    add_loss();
    if (trains_) add_backward_pass(before_loss);
    return std::move(program_);
  }

 private:
  void take_input() {
    if (!options_.has_input) return;
    values_[0] = shaped({}, 0);
    if (options_.type == DType::kFp32) return;
    values_[0] = emit({.kind = Kind::kCopy,
                       .input = values_[0],
                       .output = fresh(shaped({.type = options_.type}, 0))})
                     .output;
  }

  // Runs `nodes`, which lie in the block. Its views follow whatever their inputs now are.
  void add_forward_pass(Kind kind, Block block, const std::vector<size_t>& nodes) {
    const auto runs = [&](size_t node) { return std::ranges::binary_search(nodes, node); };
    std::optional<Instruction> fused_add;
    for (size_t i = block.begin; i < block.end; ++i) {
      const Node& node = graph_.nodes[i];
      if (node.is(LayerKind::kView)) {
        values_[i + 1] = shaped(values_[node.input], i + 1);
      } else if (runs(i)) {
        Instruction next = forward(kind, i);
        if (const std::optional<Instruction> add = std::exchange(fused_add, std::nullopt)) {
          next.sum = next.input;
          next.input = shaped(add->input, node.input);
          next.residual = shaped(add->residual, node.input);
        }
        if (node.done_by && runs(*node.done_by)) {
          fused_add = std::move(next);
        } else {
          emit(std::move(next));
        }
      }
    }
  }

  // Both forward passes of a node are the same op, even if the first one's scratch is never read.
  // A library might otherwise choose another kernel for it, which rounds differently.
  Instruction forward(Kind kind, size_t i) {
    const Node& node = graph_.nodes[i];
    const bool is_output = i + 1 == graph_.behind_views(graph_.output());
    const TensorSlot wanted =
        shaped({.type = is_output ? options_.output_type : options_.type}, i + 1);
    Instruction next{.kind = kind, .node = i, .input = values_[node.input]};
    if (node.residual) next.residual = values_[*node.residual];
    values_[i + 1] = next.output =
        node.traits().may_overwrite_input ? over(next.input, wanted) : fresh(wanted);
    if (needs_gradient_[i + 1] && SavedTensors(node).pre_activation)
      next.pre_activation = fresh(wanted);
    for (const LayerTraits::Scratch& scratch : node.traits().scratch) {
      const DType type = scratch.is_fp32 ? DType::kFp32 : options_.type;
      next.scratch.push_back(fresh({{}, type, scratch.rows, scratch.columns}));
    }
    return last_forward_[i] = next;
  }

  void add_loss() {
    const ValueId output = graph_.output();
    program_.loss.begin = std::ssize(program_.instructions);
    if (program_.is_chunked) emit(forward(Kind::kForward, output - 1));
    if (trains_)
      gradients_[output] = over(values_[output], shaped({.type = options_.type}, output));
    emit({.kind = graph_.has_loss() ? Kind::kForward : Kind::kCaller,
          .node = output,
          .input = values_[output],
          .grad_input = gradients_[output]});
    if (!program_.is_chunked && !(trains_ && graph_.has_loss())) program_.output = values_[output];
    program_.output_gradient = gradients_[output];
    if (trains_ && program_.is_chunked) add_backward(output - 1);
    program_.loss.end = std::ssize(program_.instructions);
  }

  void add_backward_pass(size_t end) {
    std::vector<Block> blocks = recomputable_blocks(graph_);
    blocks.resize(std::min(blocks.size(), options_.recomputed_blocks));
    for (size_t i = end; i-- > 0;) {
      if (!blocks.empty() && i < blocks.back().end) {
        add_forward_pass(Kind::kRecompute, blocks.back(),
                         nodes_to_recompute(graph_, needs_gradient_, blocks.back()));
        blocks.pop_back();
      }
      if (needs_gradient_[i + 1]) add_backward(i);
    }
    program_.input_gradient = gradients_.front();
  }

  // A residual add gives one buffer to both its inputs, as their gradient, and nothing is copied
  // unless a node would change it while it is shared.
  void add_backward(size_t i) {
    const Node& node = graph_.nodes[i];
    const SavedTensors saved(node);
    Instruction next{.kind = Kind::kBackward,
                     .node = i,
                     .input = saved.input ? values_[node.input] : TensorSlot(),
                     .output = saved.output ? values_[i + 1] : TensorSlot(),
                     .pre_activation = last_forward_[i].pre_activation,
                     .grad_output = std::exchange(gradients_[i + 1], {}),
                     .scratch = last_forward_[i].scratch};
    if (node.epilogue.activates() && holders(next.grad_output) > 0) {
      next.grad_output = emit({.kind = Kind::kCopy,
                               .node = i,
                               .input = next.grad_output,
                               .output = fresh(next.grad_output)})
                             .output;
    }
    std::vector<Instruction> sums;
    if (node.residual) contribute(*node.residual, next.grad_output, i, sums);
    if (needs_gradient_[node.input]) place_grad_input(next, sums);
    if (!node.is(LayerKind::kView)) emit(std::move(next));
    for (Instruction& sum : sums) emit(std::move(sum));
  }

  void place_grad_input(Instruction& next, std::vector<Instruction>& sums) {
    const Node& node = graph_.nodes[next.node];
    const GradientStorage storage = node.traits().gradient_storage;
    const TensorSlot& earlier = gradients_[node.input];
    if (node.traits().can_accumulate && holders(earlier) == 1 &&
        earlier.buffer != next.grad_output.buffer) {
      next.grad_input = earlier;
      next.accumulate_grad_input = true;
      return;
    }
    const bool in_place = storage == GradientStorage::kSame ||
                          (storage == GradientStorage::kAnywhere && holders(next.grad_output) == 0);
    next.grad_input = in_place ? shaped(next.grad_output, node.input)
                               : fresh(shaped({.type = options_.type}, node.input));
    contribute(node.input, next.grad_input, next.node, sums);
  }

  void contribute(ValueId value, const TensorSlot& gradient, size_t node,
                  std::vector<Instruction>& sums) {
    if (!needs_gradient_[value]) return;
    TensorSlot& total = gradients_[value];
    if (!total.buffer) return void(total = gradient);
    const bool in_place = holders(total) == 1 && total.buffer != gradient.buffer;
    sums.push_back({.kind = Kind::kAdd,
                    .node = node,
                    .input = total,
                    .residual = gradient,
                    .output = in_place ? total : fresh(total)});
    total = sums.back().output;
  }

  // Counts the values that still await their backward pass and have their gradient in this buffer.
  Index holders(const TensorSlot& slot) const {
    return slot.buffer ? std::ranges::count(gradients_, slot.buffer, &TensorSlot::buffer) : 0;
  }

  TensorSlot shaped(TensorSlot slot, ValueId value) const {
    const Shape& shape = graph_.shape_of(value);
    const bool is_output = value == graph_.output();
    slot.columns = shape.back();
    slot.rows = size_of(shape) / shape.back();
    slot.padding =
        is_output && options_.pads_output ? padded_length(slot.columns) - slot.columns : 0;
    slot.is_chunk = is_output && program_.is_chunked;
    return slot;
  }

  TensorSlot fresh(TensorSlot slot) {
    slot.buffer = program_.buffers.size();
    program_.buffers.push_back({slot});
    return slot;
  }

  // A new tensor that may take the memory of `old`, which has as many values.
  TensorSlot over(const TensorSlot& old, const TensorSlot& wanted) {
    const TensorSlot slot = fresh(wanted);
    if (old.type == wanted.type) program_.buffers.back().may_overwrite = old.buffer;
    return slot;
  }

  const Instruction& emit(Instruction next) {
    return program_.instructions.emplace_back(std::move(next));
  }

  const Graph& graph_;
  CompileOptions options_;
  bool trains_;
  std::vector<bool> needs_gradient_;
  std::vector<TensorSlot> values_;         // Where each value was last computed.
  std::vector<TensorSlot> gradients_;      // Each value's gradient so far.
  std::vector<Instruction> last_forward_;  // By node.
  Program program_;
};

}  // namespace

Program compile(const Graph& graph, const CompileOptions& options) {
  return Compiler(graph, options).compile();
}

}  // namespace lockstep
