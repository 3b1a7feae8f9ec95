#include <cmath>

#include "ops/base/error.h"
#include "ops/upload.h"
#include "src/model/layers/layers.h"
#include "src/model/model.h"
#include "src/model/tree_visits.h"

namespace lockstep {
namespace {

using Kind = ops::NodeProducts::Kind;

// Turns each row into the loss of its label under a tree of softmaxes, or a gated mixture of
// several. Its own products are small, and stay in fp32.
class SoftmaxTree : public Layer {
 public:
  SoftmaxTree(const LayerSetup& setup, Index branching, Index trees,
              const std::vector<Index>& gate_widths)
      : Layer(
            {.output = with_last_axis(setup.input, 1), .reach = Reach::kRow, .keeps_input = true}),
        inputs_(setup.input.back()),
        trees_(setup.counts, branching, trees),
        nodes_{.name = setup.name + "/nodes",
               .shape = {trees_.nodes(), inputs_ + 1, branching},
               .initial_bound = 0.1F / std::sqrt(static_cast<float>(inputs_)),
               .role = Parameter::Role::kTable,
               .rows_of_a_sample = size_of(output_shape()) * trees * trees_.levels(),
               .unit_shape = {inputs_, branching}} {
    nodes_.want_rows = [this](const Tokens& tokens) { want_rows(tokens); };
    announced_ = {&nodes_};
    traits_.multiply_adds = static_cast<double>(nodes_.rows_of_a_sample) *
                            static_cast<double>(inputs_) * static_cast<double>(branching);
    traits_.computes_loss = true;
    if (trees > 1) {
      std::string layers;
      for (const Index width : gate_widths) layers += fmt::format("dense({}) tanh ", width);
      gate_.emplace(layers + "dense(outputs)", setup.input, trees, ConstIndices(),
                    setup.name + "/");
      parameters_ = gate_->parameters().all();
      gate_->announce_gradients([this](const Parameter& ready) { announced_.push_back(&ready); });
      for (const Node& node : gate_->nodes()) traits_.multiply_adds += node.traits().multiply_adds;
    }
    parameters_.push_back(&nodes_);
  }

  void allocate(Device& device, Stream& stream, const Capacity& capacity,
                Precision precision) override {
    const Index visits = capacity.samples * nodes_.rows_of_a_sample;
    lists_ = {device, 6 * visits + 1};
    groups_ = {device, visits};
    x_ = {device, visits * inputs_};
    logits_ = {device, visits * trees_.branching()};
    grad_logits_ = {device, visits * trees_.branching()};
    for (Buffer<float>* each : {&visit_losses_, &visit_scores_, &shares_}) *each = {device, visits};
    if (!gate_) return;
    gate_->set_precision(precision);
    gate_->allocate_as_part(device, stream, capacity);
  }

  void forward(const LayerContext& context) override {
    const Pass& pass = context.pass;
    in_ = context.input;
    gate_logits_ = gate_ ? gate_->forward(pass, in_) : ConstTensor();
    if (pass.tokens.labels.empty()) return;  // The caller will use log_probabilities.
    Stream& stream = pass.stream;
    visits_.plan(trees_, pass.tokens.labels, pass.training ? &nodes_ : nullptr);
    sent_ = lists_.send(stream, visits_.lists);
    const Index count = visits_.row_of.size();
    const Tensor x = matrix(x_, count, inputs_);
    const Tensor logits = matrix(logits_, count, trees_.branching());
    const Tensor grad_logits = matrix(grad_logits_, pass.training ? count : 0, trees_.branching());
    products_ = {Kind::kLogits,
                 groups_.send(stream, visits_.groups),
                 slice(sent_, visits_.group_of),
                 nodes_.values,
                 x,
                 grad_logits,
                 logits,
                 inputs_,
                 trees_.branching()};
    stream.run(ops::GatherRows{in_, slice(sent_, visits_.row_of), x});
    stream.run(products_);
    stream.run(ops::SoftmaxLoss{{logits, visit_losses_.first(count), visit_scores_.first(count),
                                 grad_logits, pass.gradient_scale},
                                slice(sent_, visits_.child_of)});
    const bool trains_gate = gate_ && pass.training;
    stream.run(ops::MixPaths{visit_losses_.first(count), slice(sent_, visits_.of_path),
                             gate_logits_, context.output, shares_.span(),
                             trains_gate ? gate_->output_gradient(pass) : Tensor(), trees_.trees(),
                             trees_.levels(), pass.gradient_scale});
    if (trains_gate) stream.run(ops::ScaleRows{grad_logits, shares_.first(count)});
  }

  void backward(const LayerContext& context) override {
    const Pass& pass = context.pass;
    const auto multiply_nodes = [&](Kind kind, Tensor out) {
      products_.kind = kind;
      products_.out = out;
      context.run(products_);
    };
    multiply_nodes(Kind::kNodeGradient, nodes_.gradient);
    if (pass.gradient_ready) pass.gradient_ready(nodes_);
    const ConstTensor from_gate = gate_ ? gate_->backward(pass) : ConstTensor();
    if (context.grad_input.empty()) return;
    const Tensor of_visits = matrix(x_, products_.x.rows, inputs_);
    multiply_nodes(Kind::kInputGradient, of_visits);
    context.run(ops::SumRows{of_visits,
                             slice(sent_, visits_.starts),
                             slice(sent_, visits_.members),
                             {},
                             context.grad_input});
    if (gate_) context.run(ops::add(context.grad_input, from_gate, context.grad_input));
  }

  std::vector<double> log_probabilities(Device& device, Stream& stream, Index row) const {
    const Index nodes = trees_.nodes();
    const Index width = trees_.branching();
    std::vector<ops::NodeGroup> groups(nodes);
    std::vector<Index> each(nodes);
    for (Index node = 0; node < nodes; ++node)
      groups[each[node] = node] = {node, 0, width, {node, node + 1}};
    Upload<ops::NodeGroup> sent_groups(device, nodes);
    Upload<Index> sent_each(device, nodes);
    Upload<Index> sent_rows(device, nodes);
    const Buffer<float> x(device, nodes * inputs_);
    const Buffer<float> logits(device, nodes * width);
    stream.run(ops::GatherRows{in_, sent_rows.send(stream, std::vector<Index>(nodes, row)),
                               matrix(x, nodes, inputs_)});
    stream.run(ops::NodeProducts{Kind::kLogits,
                                 sent_groups.send(stream, groups),
                                 sent_each.send(stream, each),
                                 nodes_.values,
                                 matrix(x, nodes, inputs_),
                                 {},
                                 matrix(logits, nodes, width),
                                 inputs_,
                                 width});
    const std::vector<float> all = read_back(stream, logits.span());
    const std::vector<float> gate =
        gate_ ? read_back(stream, gate_logits_.row(row)) : std::vector<float>{0};

    std::vector<std::optional<double>> norms(nodes);
    std::vector<double> words(trees_.words());
    std::vector<float> of_trees(trees_.trees());
    const double gate_norm = log_sum_exp(gate);
    for (Index word = 0; word < trees_.words(); ++word) {
      for (Index tree = 0; tree < trees_.trees(); ++tree) {
        double total = gate[tree] - gate_norm;
        trees_.climb(tree, word, [&](WordTrees::Turn turn) {
          const ConstFloats own = ConstFloats(all).subspan(turn.node * width, turn.children);
          std::optional<double>& norm = norms[turn.node];
          if (!norm) norm = log_sum_exp(own);
          total += own[turn.child] - *norm;
        });
        of_trees[tree] = static_cast<float>(total);
      }
      words[word] = log_sum_exp(of_trees);
    }
    return words;
  }

 private:
  static Tensor matrix(const Buffer<float>& buffer, Index rows, Index columns) {
    return Tensor(buffer.first(rows * columns)).with_columns(columns);
  }

  void want_rows(const Tokens& tokens) {
    for (const Index label : tokens.labels) {
      for (Index tree = 0; label != ops::kNoLabel && tree < trees_.trees(); ++tree) {
        trees_.climb(tree, label, [&](WordTrees::Turn turn) { nodes_.rows.push_back(turn.node); });
      }
    }
  }

  static double log_sum_exp(ConstFloats values) {
    const double largest = std::ranges::max(values);
    double total = 0;
    for (const double value : values) total += std::exp(value - largest);
    return largest + std::log(total);
  }

  Index inputs_;
  WordTrees trees_;
  Parameter nodes_;
  std::optional<Model> gate_;
  TreeVisits visits_;
  Upload<Index> lists_;
  Upload<ops::NodeGroup> groups_;
  ConstIndices sent_;
  ops::NodeProducts products_;
  Buffer<float> x_;
  Buffer<float> logits_;
  Buffer<float> grad_logits_;
  Buffer<float> visit_losses_;
  Buffer<float> visit_scores_;
  Buffer<float> shares_;
  ConstTensor in_;
  ConstTensor gate_logits_;
};

Index branching_of(const LayerSetup& setup) {
  if (setup.counts.empty()) refuse("it needs a text or token ids as --train.");
  return setup.arguments.whole("branching", 2, 100);
}

}  // namespace

Layers make_softmax_tree(const LayerSetup& setup) {
  return only(std::make_unique<SoftmaxTree>(setup, branching_of(setup), 1, std::vector<Index>()));
}

Layers make_softmax_forest(const LayerSetup& setup) {
  const Index branching = branching_of(setup);
  const Index trees = setup.arguments.whole("trees", 2, 3);
  return only(
      std::make_unique<SoftmaxTree>(setup, branching, trees, setup.arguments.sizes("gate")));
}

std::vector<double> tree_log_probabilities(const Layer& tree, Device& device, Stream& stream,
                                           Index row) {
  return dynamic_cast<const SoftmaxTree&>(tree).log_probabilities(device, stream, row);
}

}  // namespace lockstep
