#include <cmath>

#include "ops/error.h"
#include "ops/upload.h"
#include "src/model/model.h"
#include "src/model/tree_visits.h"

namespace lockstep {
namespace {

using Kind = ops::NodeProducts::Kind;

// Turns each row into the loss of its label under a tree of softmaxes, or a gated mixture of
// several.
class SoftmaxTree : public Layer {
 public:
  SoftmaxTree(const LayerSetup& setup, Index branching, Index trees,
              const std::vector<Index>& gate_widths)
      : Layer(with_last_axis(setup.input, 1)),
        inputs_(setup.input.back()),
        rows_(size_of(output_shape())),
        trees_(setup.counts, branching, trees),
        nodes_{.name = setup.name + "/nodes",
               .shape = {trees_.nodes(), inputs_ + 1, branching},
               .initial_bound = 0.1F / std::sqrt(static_cast<float>(inputs_)),
               .role = Parameter::Role::kTable,
               .rows_of_a_sample = rows_ * trees * trees_.levels(),
               .unit_shape = {inputs_, branching}} {
    if (trees == 1) return;
    std::string layers;
    for (const Index width : gate_widths) layers += fmt::format("dense({}) tanh ", width);
    gate_.emplace(layers + "dense(outputs)", setup.input, trees, ConstIndices(), setup.name + "/");
  }

  std::vector<Parameter*> parameters() override {
    std::vector<Parameter*> all = gate_ ? gate_->parameters().all() : std::vector<Parameter*>();
    all.push_back(&nodes_);
    return all;
  }

  MemoryUse memory_use() const override { return {.keeps_input = true}; }

  Index scratch_of_a_sample() const override {
    return nodes_.rows_of_a_sample * (inputs_ + 2 * trees_.branching() + 32);
  }

  void allocate(Device& device, Stream& stream, const Capacity& capacity) override {
    const Index visits = capacity.samples * nodes_.rows_of_a_sample;
    lists_ = {device, 6 * visits + 1};
    groups_ = {device, visits};
    x_ = {device, visits * inputs_};
    logits_ = {device, visits * trees_.branching()};
    slopes_ = {device, visits * trees_.branching()};
    for (Buffer<float>* each : {&visit_losses_, &visit_scores_, &shares_}) *each = {device, visits};
    if (!gate_) return;
    gate_->allocate_as_part(device, stream, capacity);
    from_gate_ = {device, capacity.samples * rows_ * inputs_};
  }

  void want_rows(const Tokens& tokens) override {
    for (const Index label : tokens.labels) {
      for (Index tree = 0; label != ops::kNoLabel && tree < trees_.trees(); ++tree) {
        trees_.climb(tree, label, [&](WordTrees::Turn turn) { nodes_.rows.push_back(turn.node); });
      }
    }
  }

  void announce_gradients(const GradientReady& ready) const override {
    ready(nodes_);
    if (gate_) gate_->announce_gradients(ready);
  }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    in_ = in;
    gate_logits_ = gate_ ? gate_->forward(pass, in) : ConstFloats();
    if (pass.tokens.labels.empty()) return {};  // log_probabilities follows.
    Stream& stream = pass.stream;
    visits_.plan(trees_, pass.tokens.labels, pass.training ? &nodes_ : nullptr);
    sent_ = lists_.send(stream, visits_.lists);
    const Index count = visits_.row_of.size();
    const Floats x = x_.first(count * inputs_);
    const Floats logits = logits_.first(count * trees_.branching());
    const Floats slopes = slopes_.first(pass.training ? std::ssize(logits) : 0);
    products_ = {Kind::kLogits,
                 groups_.send(stream, visits_.groups),
                 slice(sent_, visits_.group_of),
                 nodes_.values,
                 x,
                 slopes,
                 logits,
                 inputs_,
                 trees_.branching()};
    stream.run(ops::GatherRows{in, slice(sent_, visits_.row_of), x, inputs_});
    stream.run(products_);
    stream.run(ops::SoftmaxLoss{{logits, trees_.branching(), visit_losses_.first(count),
                                 visit_scores_.first(count), slopes, pass.gradient_scale},
                                slice(sent_, visits_.child_of)});
    stream.run(ops::MixPaths{visit_losses_.first(count), slice(sent_, visits_.of_path),
                             gate_logits_, out, shares_.span(),
                             gate_ ? gate_->output_gradient(pass.samples) : Floats(),
                             trees_.trees(), trees_.levels(), pass.gradient_scale});
    if (gate_ && pass.training)
      stream.run(ops::ScaleRows{slopes, shares_.first(count), trees_.branching()});
    return out;
  }

  Floats backward(const Pass& pass, Floats /*gradient*/, Floats spare) override {
    const auto multiply_nodes = [&](Kind kind, Floats out) {
      products_.kind = kind;
      products_.out = out;
      pass.stream.run(products_);
    };
    multiply_nodes(Kind::kNodeGradient, nodes_.gradient);
    if (pass.gradient_ready) pass.gradient_ready(nodes_);
    const Floats of_visits = x_.first(std::ssize(products_.x));
    multiply_nodes(Kind::kInputGradient, of_visits);
    pass.stream.run(ops::SumRows{of_visits,
                                 slice(sent_, visits_.starts),
                                 slice(sent_, visits_.members),
                                 {},
                                 spare,
                                 inputs_});
    if (gate_) {
      const ConstFloats from_gate = gate_->backward(pass, from_gate_.first(std::ssize(spare)));
      pass.stream.run(ops::Add{spare, from_gate, spare});
    }
    return spare;
  }

  std::vector<double> log_probabilities(Device& device, Stream& stream, Index row) override {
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
                               x.span(), inputs_});
    stream.run(ops::NodeProducts{Kind::kLogits,
                                 sent_groups.send(stream, groups),
                                 sent_each.send(stream, each),
                                 nodes_.values,
                                 x.span(),
                                 {},
                                 logits.span(),
                                 inputs_,
                                 width});
    const std::vector<float> all = read_back(stream, logits.span());
    const std::vector<float> gate =
        gate_ ? read_back(stream, gate_logits_.subspan(row * trees_.trees(), trees_.trees()))
              : std::vector<float>{0};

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
  static double log_sum_exp(ConstFloats values) {
    const double largest = std::ranges::max(values);
    double total = 0;
    for (const double value : values) total += std::exp(value - largest);
    return largest + std::log(total);
  }

  Index inputs_;
  Index rows_;  // Of a sample.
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
  Buffer<float> slopes_;
  Buffer<float> visit_losses_;
  Buffer<float> visit_scores_;
  Buffer<float> shares_;
  Buffer<float> from_gate_;
  ConstFloats in_;
  ConstFloats gate_logits_;
};

Index branching_of(const LayerSetup& setup) {
  if (setup.counts.empty()) refuse("it needs a text or token ids as --train.");
  return setup.arguments.whole("branching", 2, 100);
}

}  // namespace

std::unique_ptr<Layer> make_softmax_tree(const LayerSetup& setup, Layer* /*previous*/) {
  return std::make_unique<SoftmaxTree>(setup, branching_of(setup), 1, std::vector<Index>());
}

std::unique_ptr<Layer> make_softmax_forest(const LayerSetup& setup, Layer* /*previous*/) {
  const Index branching = branching_of(setup);
  const Index trees = setup.arguments.whole("trees", 2, 3);
  return std::make_unique<SoftmaxTree>(setup, branching, trees, setup.arguments.sizes("gate"));
}

}  // namespace lockstep
