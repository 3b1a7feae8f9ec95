#include "src/model/model.h"

#include <gmock/gmock.h>

#include "src/model/loss.h"
#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr Index kSamples = 6;
constexpr Index kOutputs = 3;

class Gradients : public OnBackend {
 protected:
  // Compares the backward pass with central differences, for each parameter along a random
  // direction.
  void check(const std::string& text, LossKind kind, const Shape& input = {2, 5}) {
    SCOPED_TRACE(text);
    Model model(text, input, kOutputs);
    model.add_loss({kind});
    model.allocate(device(), stream(), {kSamples, kSamples});
    const Parameters& parameters = model.parameters();
    const Vector start = normal_values(parameters.flat_size(), 1, 0.4F);
    Vector targets = normal_values(kSamples * kOutputs, 2);
    for (float& target : targets) target = target > 0 ? 1 : 0;
    const Batch batch{kSamples, upload(normal_values(kSamples * size_of(input), 3)),
                      upload(std::vector<Index>{0, 1, 2, 2, 1, 0}), upload(targets)};
    Pass pass{stream(), kSamples, true, Key(4)};
    pass.take(batch);
    const auto loss_at = [&](const Vector& weights) {
      write(weights, parameters.values());
      const std::span<LossTotals> totals = upload(std::vector<LossTotals>(1));
      pass.totals = totals.data();
      model.forward(pass, batch.inputs);
      return download(totals)[0].loss;
    };
    loss_at(start);
    model.backward(pass);
    const Vector gradient = download(parameters.gradient());
    const Vector direction = normal_values(parameters.flat_size(), 5);
    for (const Node& node : model.nodes()) {
      for (const Parameter* parameter : node.layer->parameters()) {
        if (parameter->role == Parameter::Role::kStatistics) continue;
        constexpr float kStep = 5e-4F;
        Vector ahead = start;
        Vector behind = start;
        double slope = 0;
        for (Index i = parameter->range.begin;
             i < parameter->range.begin + size_of(parameter->shape); ++i) {
          ahead[i] += kStep * direction[i];
          behind[i] -= kStep * direction[i];
          slope += gradient[i] * direction[i];
        }
        EXPECT_NEAR((loss_at(ahead) - loss_at(behind)) / (2 * kStep), slope,
                    0.004 + 0.004 * std::abs(slope))
            << parameter->name;
      }
    }
  }
};

TEST_P(Gradients, OfEachLayerMatchFiniteDifferences) {
  for (const char* layers :
       {"dense(7, bias=false)",
        "relu",
        "tanh",
        "sigmoid",
        "gelu",
        "gelu(approx=true)",
        "dropout(0.3)",
        "dropout(0.3) tanh",
        "gelu relu",
        "leaky_relu(0.3)",
        "rescale(-1.5, 0.25) leaky_relu(-0.5) tanh",
        "flatten sigmoid",
        "batchnorm",
        "flatten batchnorm tanh",
        "lstm(5)",
        "lstm(3) lstm(6, last=true)",
        "layernorm",
        "positions attention(2)",
        "conv(3,2,stride=2) tanh",
        "avgpool(2)",
        "maxpool(2x1) globalpool",
        "repeat(2){residual{gelu dense(4)}}",
        "residual{dense(4) gelu} layernorm residual{layernorm} tanh",
        "residual{batchnorm} gelu residual{reshape(2x4)} residual{dropout(0.2)}",
        "residual{residual{dense(4) sigmoid}} flatten layernorm",
        "conv(3,1) residual{conv(3,2) batchnorm} tanh residual{conv(5,2) batchnorm}",
        "residual{tanh residual{dense(3) dropout(0.2)}}"}) {
    check(fmt::format("dense(4) {} flatten dense(outputs)", layers), LossKind::kSoftmax);
  }
}

TEST_P(Gradients, OfEachLossMatchFiniteDifferences) {
  for (const auto& [name, kind] : kLosses) {
    if (!is_tree(kind)) check("flatten dense(8) tanh dense(outputs)", kind);
  }
}

LOCKSTEP_TEST_ON(every_device(), Gradients);

TEST(ModelLanguage, InfersShapesAndSpellsOutDefaults) {
  const Model model("flatten dense(1024) relu dense(1024) relu dense(outputs)", {28, 28}, 10);
  EXPECT_EQ(model.parameters().count(), 785 * 1024 + 1025 * 1024 + 1025 * 10);
  EXPECT_EQ(model.nodes().back().name, "dense_3");
  EXPECT_EQ(model.nodes().back().canonical_spec, "dense(10, bias=true)");
  EXPECT_EQ(Model(model.canonical_spec(), {28, 28}, 10).canonical_spec(), model.canonical_spec());
}

TEST(ModelLanguage, PointsAtTheLayerAtFault) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"flatten dens(3)", "dense"},
           {"flatten dense(0)", "layer 2"},
           {"dense(3) dropout(1)", "layer 2"},
           {"dense(3, bais=false)", "bias"},
           {"dense", "units"},
           {"dense(3", "--model"},
           {"relu", "nothing to train"},
           {"dense(2000000) dense(2000000)", "does not fit in memory"}}) {
    EXPECT_THAT(message_of([&text = text] { Model(text, {4}, 2); }), testing::HasSubstr(cause))
        << text;
  }
}

}  // namespace
}  // namespace lockstep::test
