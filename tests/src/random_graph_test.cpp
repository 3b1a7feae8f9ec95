// Random graphs must give the same results however they are fused, planned and recomputed.
#include <list>
#include <set>

#include "src/model/layers/layers.h"
#include "src/model/model.h"
#include "src/model/passes/backward_needs.h"
#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr Index kGraphSamples = 3;
constexpr Index kGraphOutputs = 7;
constexpr Index kGraphPositions = 5;

struct RandomGraph {
  explicit RandomGraph(unsigned seed) : engine(seed), is_text(seed % 2 == 0) {
    do {
      text = is_text ? "embedding(4) " + layers(0) + " dense(4) " +
                           pick({"dense(outputs)", "dense(outputs, tied=true)",
                                 "rmsnorm dense(outputs, bias=false)", "dense(outputs) tanh"})
                     : layers(0) + " flatten dense(outputs)" + pick({"", " relu", " flatten"});
    } while (message_of([this] { build(); }) != "(no error)");
    const Graph graph = build();
    const bool freezes = engine() % 2 == 0;
    for (size_t i = 0; freezes && i + 3 < graph.nodes.size(); ++i) {
      for (const Parameter* parameter : graph.nodes[i].layer->parameters()) {
        if (parameter->is_trained() && engine() % (2 + i / 4) == 0)
          frozen.push_back(parameter->name);
      }
    }
  }

  Shape input() const { return is_text ? Shape{kGraphPositions} : Shape{4, 4, 2}; }
  Graph build() const { return build_graph(text, input(), kGraphOutputs, counts); }

  std::string pick(const std::vector<std::string>& choices) {
    return choices[engine() % choices.size()];
  }

  std::string layer(int depth) {
    switch (depth < 3 ? engine() % 9 : 4 + engine() % 5) {
      case 0:
      case 1: return "residual{" + layers(depth + 1) + "}";
      case 2: return "residual{" + layers(depth + 1) + " shortcut{" + layers(3) + "}}";
      case 3: return "repeat(2){" + layers(depth + 1) + "}";
      case 4:
        return pick({"relu", "tanh", "sigmoid", "gelu", "gelu(approx=true)", "dropout(0.2)",
                     "leaky_relu(0.2)", "rescale(0.5, 1)"});
      case 5: return pick({"layernorm", "rmsnorm", "batchnorm"});
      case 6: return pick({"dense(4)", "dense(4, bias=false) gelu", "dense(6) tanh", "swiglu(3)"});
      default:
        return is_text ? pick({"attention(2)", "attention(2, kv_heads=1, rope=100)", "lstm(4)",
                               "positions", "layernorm dense(4)"})
                       : pick({"conv(4,3)", "conv(2,3) batchnorm", "conv(4,1) relu maxpool(2)",
                               "maxpool(1)", "avgpool(2,stride=1,pad=same)", "zeropad(1,0,1,0)"});
    }
  }

  std::string layers(int depth) {
    std::string all = layer(depth);
    for (unsigned more = engine() % (depth == 0 ? 5 : 3); more > 0; --more)
      all += " " + layer(depth);
    return all;
  }

  std::mt19937 engine;
  bool is_text;
  std::vector<Index> counts = std::vector<Index>(is_text ? kGraphOutputs : 0, 1);
  std::string text;
  std::vector<std::string> frozen;
};

// The reference: unfused layers, with memory of its own for every tensor and a sum for every
// gradient.
class PlainModel {
 public:
  PlainModel(Bench& bench, const RandomGraph& random, const Capacity& capacity)
      : bench_(bench), graph_(random.build()) {
    std::vector<Parameter*> all;
    for (const Node& node : graph_.nodes) {
      for (Parameter* parameter : node.layer->parameters()) {
        parameter->is_frozen = std::ranges::count(random.frozen, parameter->name) > 0;
        all.push_back(parameter);
      }
    }
    parameters_ = Parameters(all);
    parameters_.allocate(bench.device(), bench.stream(), capacity.batch);
    loss_ = make_loss({}, random.is_text ? kGraphPositions : 1);
    loss_->allocate(bench.device(), bench.stream(), capacity, Precision::kFp32);
    for (const Node& node : graph_.nodes)
      node.layer->allocate(bench.device(), bench.stream(), capacity, Precision::kFp32);
  }

  Parameters& parameters() { return parameters_; }

  void forward(const Pass& pass, ConstTensor inputs) {
    values_ = {inputs.with_columns(graph_.input.back())};
    contexts_.clear();
    for (const Node& node : graph_.nodes) {
      LayerContext& context = contexts_.emplace_back(context_for(node, pass));
      if (node.is(LayerKind::kView) || node.traits().may_overwrite_input) {
        bench_.run(ops::cast(context.input, context.output));
        context.input = context.output;
      }
      node.layer->forward(context);
      values_.emplace_back(context.output);
    }
    gradients_.clear();
    for (ValueId value = 0; value <= graph_.output(); ++value) gradients_.push_back(zeros(value));
    loss_->forward({.pass = pass, .input = values_.back(), .grad_input = gradients_.back()});
  }

  void backward(const Pass& /*pass*/) {
    const bool skips_first = graph_.nodes.front().word() == "embedding" &&
                             graph_.nodes.front().layer->parameters().front()->is_frozen;
    for (size_t i = graph_.nodes.size(); i-- > (skips_first ? 1 : 0);) {
      const Node& node = graph_.nodes[i];
      LayerContext& context = contexts_[i];
      context.grad_output = gradients_[i + 1];
      context.grad_input = node.traits().gradient_storage == GradientStorage::kSame
                               ? context.grad_output
                               : zeros(node.input);
      node.layer->backward(context);
      add_to(node.input, context.grad_input);
      if (node.residual) add_to(*node.residual, context.grad_output);
    }
  }

 private:
  Tensor zeros(Index rows, Index columns) {
    return bench_.matrix(Vector(kGraphSamples * rows * columns), columns);
  }
  Tensor zeros(ValueId value) {
    const Shape& shape = graph_.shape_of(value);
    return zeros(size_of(shape) / shape.back(), shape.back());
  }
  void add_to(ValueId value, const Tensor& gradient) const {
    bench_.run(ops::add(gradients_[value], gradient, gradients_[value]));
  }

  LayerContext context_for(const Node& node, const Pass& pass) {
    std::vector<Tensor>& scratch = scratches_.emplace_back();
    for (const LayerTraits::Scratch& own : node.traits().scratch)
      scratch.push_back(zeros(own.rows, own.columns));
    const Parameter* bias = node.epilogue.bias;
    const ValueId output = values_.size();
    return {.pass = pass,
            .input = values_[node.input],
            .output = zeros(output),
            .scratch = scratch,
            .epilogue = {bias != nullptr ? bias->values.flat() : Tensor(), node.epilogue.activation,
                         node.residual ? values_[*node.residual] : ConstTensor(),
                         node.epilogue.activates() ? zeros(output) : Tensor()},
            .grad_bias = bias != nullptr ? bias->gradient.flat() : Tensor()};
  }

  Bench& bench_;
  Graph graph_;
  Parameters parameters_;
  std::unique_ptr<Layer> loss_;
  std::vector<ConstTensor> values_;
  std::vector<Tensor> gradients_;
  std::list<std::vector<Tensor>> scratches_;
  std::vector<LayerContext> contexts_;
};

// Takes two steps of two micro-batches each, of which the second continues the first. Returns the
// gradient and the loss of both.
template <class AnyModel>
Vector results_of(Bench& bench, const RandomGraph& random, AnyModel& model) {
  Parameters& parameters = model.parameters();
  parameters.initialize(bench.stream(), Key(1));
  for (Parameter* table : parameters.tables()) {
    table->rows.resize(kGraphOutputs);
    std::iota(table->rows.begin(), table->rows.end(), 0);
  }
  Vector results;
  for (int step = 0; step < 2; ++step) {
    const std::span<LossTotals> totals = bench.upload(std::vector<LossTotals>(1));
    bench.stream().zero(parameters.gradient());
    for (int part = 0; part < 2; ++part) {
      const auto draw = [&](Index count, int purpose) {
        std::vector<Index> drawn(count);
        for (Index i = 0; i < count; ++i)
          drawn[i] = static_cast<Index>(Key(purpose).with(2 * step + part).bits(i) % kGraphOutputs);
        return drawn;
      };
      const std::vector<Index> ids = draw(random.is_text ? kGraphSamples * kGraphPositions : 0, 1);
      const std::vector<Index> labels = draw(random.is_text ? std::ssize(ids) : kGraphSamples, 2);
      const Pass pass{.stream = bench.stream(),
                      .samples = kGraphSamples,
                      .training = true,
                      .key = Key(3).with(step),
                      .first_sample = part * kGraphSamples,
                      .accumulate = part > 0,
                      .tokens = {ids, labels},
                      .labels = bench.upload(labels),
                      .totals = totals.data(),
                      .continues = step > 0};
      const Index values = random.is_text ? 0 : kGraphSamples * size_of(random.input());
      model.forward(pass, bench.upload(normal_values(values, 2 * step + part)));
      model.backward(pass);
    }
    std::ranges::copy(bench.download(parameters.gradient()), std::back_inserter(results));
    results.push_back(static_cast<float>(bench.download(totals)[0].loss));
  }
  return results;
}

constexpr Capacity kGraphCapacity{.samples = kGraphSamples,
                                  .batch = 2 * kGraphSamples,
                                  .streams = 2 * kGraphSamples,
                                  .chunk_rows = 4};

Model model_of(const RandomGraph& random, Precision precision) {
  Model model(random.text, random.input(), kGraphOutputs, random.counts);
  if (!random.frozen.empty()) model.freeze(random.frozen);
  model.set_precision(precision);
  model.add_loss({});
  return model;
}

Vector planned_results(Bench& bench, const RandomGraph& random, Precision precision,
                       size_t recomputed_blocks) {
  Model model = model_of(random, precision);
  Capacity capacity = kGraphCapacity;
  capacity.recomputed_blocks = recomputed_blocks;
  model.allocate(bench.device(), bench.stream(), capacity);
  return results_of(bench, random, model);
}

class RandomGraphs : public OnBackend {
 protected:
  template <class Check>
  void for_each_graph(const Check& check) {
    for (unsigned seed = 0; seed < (GetParam().gpu ? 8 : 300) && !HasFailure(); ++seed) {
      const RandomGraph random(seed);
      SCOPED_TRACE(fmt::format("{}, with {} frozen", random.text, join(random.frozen, " ")));
      check(random);
    }
  }
};

TEST_P(RandomGraphs, AgreeWithPlainExecution) {
  for_each_graph([&](const RandomGraph& random) {
    PlainModel plain(*this, random, kGraphCapacity);
    EXPECT_LT(noise_in(planned_results(*this, random, Precision::kFp32, 0),
                       results_of(*this, random, plain)),
              1e-9);
  });
}

TEST_P(RandomGraphs, KeepEveryBitWhenBlocksAreRecomputed) {
  size_t all_blocks = 0;
  for_each_graph([&](const RandomGraph& random) {
    const Precision precision = random.text.size() % 2 == 0 ? Precision::kFp32 : Precision::kBf16;
    const size_t blocks = recomputable_blocks(model_of(random, precision).graph()).size();
    all_blocks += blocks;
    const Vector kept = planned_results(*this, random, precision, 0);
    for (const size_t count : std::set{blocks / 2, blocks}) {
      EXPECT_TRUE(count == 0 || same_bits(planned_results(*this, random, precision, count), kept))
          << count << " blocks";
    }
  });
  EXPECT_GT(all_blocks, 4);
}

LOCKSTEP_TEST_ON(every_device(), RandomGraphs);

TEST(MemoryPlans, GrowWithNeitherDepthNorVocabularyBeyondTheBlocksInputs) {
  constexpr Index kLength = 4096;
  constexpr Index kWidth = 64;
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  const auto bytes = [&](Index depth, Index vocabulary, Index samples) {
    const std::vector<Index> counts(vocabulary, 1);
    Model model(fmt::format("embedding({}) repeat({}){{residual{{rmsnorm swiglu(256)}}}} rmsnorm "
                            "dense(outputs)",
                            kWidth, depth),
                {kLength}, vocabulary, counts);
    model.add_loss({});
    return model.activation_bytes(*cpu,
                                  {.samples = samples, .batch = samples, .recomputed_blocks = 99});
  };
  constexpr Index kBlockInput = kLength * kWidth * sizeof(float);
  EXPECT_LE(bytes(24, 10, 1) - bytes(4, 10, 1), 21 * kBlockInput);
  EXPECT_LE(bytes(4, 50000, 8) - bytes(4, 10, 8), Index{512} * 50000 * sizeof(float));
}

}  // namespace
}  // namespace lockstep::test
