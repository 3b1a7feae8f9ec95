#include "src/model/passes/memory_plan.h"

#include <utility>

namespace lockstep {
namespace {

// cuBLAS picks its kernels by alignment, up to this many bytes.
constexpr Index kAlignment = 256;

// With n nodes, node i runs forward at time i, the loss at time n, and node i backward at 2n - i.
struct Lifetime {
  Index bytes;
  size_t first;
  size_t last;
};

class Planner {
 public:
  using Slot = MemoryPlan::Slot;

  Planner(const Graph& graph, const MemoryPlan::Request& request, MemoryPlan& plan)
      : graph_(graph),
        request_(request),
        count_(graph.nodes.size()),
        plan_(plan),
        last_reader_(count_ + 1),
        gradients_(count_ + 1) {
    last_reader_.back() = count_;
    for (size_t i = count_; i-- > 0;) {
      const Node& node = graph.nodes[i];
      const size_t until =
          node.is(LayerKind::kView) ? last_reader_[i + 1] : node.done_by.value_or(i);
      for (const ValueId value : {node.input, node.residual.value_or(node.input)})
        last_reader_[value] = std::max(last_reader_[value], until);
    }
  }

  void go_forward() {
    ValueId output = count_;
    while (graph_.nodes[output - 1].is(LayerKind::kView)) output = graph_.nodes[output - 1].input;
    plan_.values[0] = shaped({}, 0);
    if (request_.has_input && request_.type != DType::kFp32)
      plan_.values[0] = fresh(shaped({.type = request_.type}, 0), 0);
    keep(plan_.values[0], last_reader_[0]);
    for (size_t i = 0; i < count_; ++i) {
      if (graph_.nodes[i].is(LayerKind::kView)) {
        plan_.values[i + 1] = shaped(plan_.values[graph_.nodes[i].input], i + 1);
      } else {
        place_outputs(i, i + 1 == output ? request_.output_type : request_.type);
      }
    }
  }

  void go_backward() {
    if (request_.first_gradient > count_) return;
    // The loss overwrites the outputs with their gradient, unless the backward pass reads them.
    gradients_.back() = plan_.output_gradient =
        over_or_fresh(plan_.values.back(), shaped({.type = request_.type}, count_), count_);
    for (size_t i = count_; i-- > 0 && i + 1 >= request_.first_gradient;) place_gradients(i);
    plan_.input_gradient = gradients_.front();
    keep(plan_.input_gradient, 2 * count_);
  }

  // Assigns offsets, largest buffer first: each takes the lowest one free for its whole lifetime.
  void arrange() {
    std::vector<size_t> by_size(lifetimes_.size());
    std::iota(by_size.begin(), by_size.end(), 0);
    std::ranges::stable_sort(by_size, std::greater<>(),
                             [&](size_t buffer) { return lifetimes_[buffer].bytes; });
    const auto offset_of = [&](size_t buffer) { return plan_.offsets[buffer]; };
    plan_.offsets.resize(lifetimes_.size());
    std::vector<size_t> by_offset;
    for (const size_t buffer : by_size) {
      const Lifetime& next = lifetimes_[buffer];
      Index offset = 0;
      for (const size_t placed : by_offset) {
        const Lifetime& other = lifetimes_[placed];
        if (other.last < next.first || next.last < other.first) continue;
        if (offset + next.bytes <= offset_of(placed)) break;
        offset = std::max(offset, offset_of(placed) + other.bytes);
      }
      plan_.offsets[buffer] = offset;
      by_offset.insert(std::ranges::upper_bound(by_offset, offset, {}, offset_of), buffer);
      plan_.bytes = std::max(plan_.bytes, offset + next.bytes);
    }
  }

 private:
  void place_outputs(size_t i, DType type) {
    const Node& node = graph_.nodes[i];
    const LayerTraits& traits = node.traits();
    MemoryPlan::NodePlan& own = plan_.nodes[i];
    const bool trained = i + 1 >= request_.first_gradient;
    const size_t saved_until = trained ? 2 * count_ - i : i;
    const Slot& input = plan_.values[node.input];
    if (traits.keeps_input) keep(input, saved_until);
    const Slot wanted = shaped({.type = type}, i + 1);
    const size_t time = node.done_by.value_or(i);
    const Slot& output = plan_.values[i + 1] =
        traits.may_overwrite_input ? over_or_fresh(input, wanted, time) : fresh(wanted, time);
    keep(output, last_reader_[i + 1]);
    if (traits.keeps_output) keep(output, saved_until);
    if (trained && node.epilogue.activates()) {
      const bool by_output = is_monotonic(node.epilogue.activation);
      if (!by_output) own.pre_activation = fresh(wanted, i);
      keep(by_output ? output : own.pre_activation, saved_until);
    }
    for (const LayerTraits::Scratch& scratch : traits.scratch) {
      const DType own_type = scratch.is_fp32 ? DType::kFp32 : request_.type;
      own.scratch.push_back(fresh({{}, own_type, scratch.rows, scratch.columns}, i));
      keep(own.scratch.back(), saved_until);
    }
  }

  // A residual add gives one buffer to both its inputs, as their gradient, and nothing is copied
  // unless a node would change it while it is shared.
  void place_gradients(size_t i) {
    const Node& node = graph_.nodes[i];
    const LayerTraits& traits = node.traits();
    MemoryPlan::NodePlan& own = plan_.nodes[i];
    const size_t time = 2 * count_ - i;
    own.grad_output = std::exchange(gradients_[i + 1], {});
    keep(own.grad_output, time);
    if (node.epilogue.activates() && holders(own.grad_output) > 0) {
      own.shared_gradient = own.grad_output;
      own.grad_output = fresh(own.grad_output, time);
    }
    if (node.residual) contribute(*node.residual, own.grad_output, i);
    if (node.input < request_.first_gradient) return;
    const Slot wanted = shaped({.type = request_.type}, node.input);
    const Slot& earlier = gradients_[node.input];
    if (traits.can_accumulate && holders(earlier) == 1 &&
        earlier.buffer != own.grad_output.buffer) {
      own.grad_input = earlier;
      own.accumulate_grad_input = true;
      return keep(earlier, time);
    }
    const bool in_place =
        traits.gradient_storage == GradientStorage::kSame ||
        (traits.gradient_storage == GradientStorage::kAnywhere && holders(own.grad_output) == 0);
    own.grad_input = in_place ? shaped(own.grad_output, node.input) : fresh(wanted, time);
    contribute(node.input, own.grad_input, i);
  }

  void contribute(ValueId value, const Slot& gradient, size_t node) {
    if (value < request_.first_gradient) return;
    Slot& total = gradients_[value];
    if (!total.buffer) return void(total = gradient);
    const size_t time = 2 * count_ - node;
    keep(total, time);
    const bool in_place = holders(total) == 1 && total.buffer != gradient.buffer;
    total =
        plan_.nodes[node]
            .sums
            .emplace_back(MemoryPlan::Sum{total, gradient, in_place ? total : fresh(total, time)})
            .out;
  }

  // Counts the values that still await their backward pass and have their gradient in this buffer.
  Index holders(const Slot& slot) const {
    return slot.buffer ? std::ranges::count(gradients_, slot.buffer, &Slot::buffer) : 0;
  }

  Slot shaped(Slot slot, ValueId value) const {
    const Shape& shape = graph_.shape_of(value);
    slot.columns = shape.back();
    slot.rows = size_of(shape) / shape.back();
    const bool pads = value == count_ && request_.pads_output;
    slot.padding = pads ? padded_length(slot.columns) - slot.columns : 0;
    return slot;
  }

  void keep(const Slot& slot, size_t until) {
    if (slot.buffer) lifetimes_[*slot.buffer].last = std::max(lifetimes_[*slot.buffer].last, until);
  }

  Slot fresh(Slot slot, size_t time) {
    slot.buffer = lifetimes_.size();
    lifetimes_.push_back({bytes_of(slot), time, time});
    plan_.unshared_bytes += bytes_of(slot);
    return slot;
  }

  // Takes the memory of `old`, which has as many values, if nothing reads that after `time`.
  Slot over_or_fresh(const Slot& old, Slot wanted, size_t time) {
    if (!old.buffer || old.type != wanted.type || lifetimes_[*old.buffer].last > time)
      return fresh(wanted, time);
    wanted.buffer = old.buffer;
    plan_.unshared_bytes += bytes_of(wanted);
    return wanted;
  }

  static Index bytes_of(const Slot& slot) {
    return round_up(slot.rows * (slot.columns + slot.padding) * element_bytes(slot.type),
                    kAlignment);
  }

  const Graph& graph_;
  MemoryPlan::Request request_;
  size_t count_;
  MemoryPlan& plan_;
  std::vector<size_t> last_reader_;  // The time of each value's last use in the forward pass.
  std::vector<Slot> gradients_;      // Each value's gradient so far.
  std::vector<Lifetime> lifetimes_;  // One for each buffer.
};

}  // namespace

MemoryPlan::MemoryPlan(const Graph& graph, const Request& request)
    : values(graph.output() + 1), nodes(graph.nodes.size()) {
  Planner planner(graph, request, *this);
  planner.go_forward();
  planner.go_backward();
  planner.arrange();
}

}  // namespace lockstep
