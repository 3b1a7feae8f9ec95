#include <gmock/gmock.h>

#include "src/model/model.h"
#include "src/model/passes/causality.h"
#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr Index kPositions = 6;
constexpr Index kTokens = 5;

Model text_model(const std::string& layers) {
  return {"embedding(8) " + layers + " dense(outputs)",
          {kPositions},
          kTokens,
          std::vector<Index>(kTokens, 1)};
}

// Changes each token in turn, and looks at the logits of the positions before it.
bool is_seen_to_leak(const std::string& layers) {
  Bench bench({}, 1);
  Model model = text_model(layers);
  model.allocate(bench.device(), bench.stream(), {1});
  bench.write(normal_values(model.parameters().flat_size(), 1), model.parameters().values());
  const auto logits = [&](Index changed, Index positions) {
    std::vector<Index> ids(kPositions);
    for (Index i = 0; i < kPositions; ++i) ids[i] = (i + (i == changed ? 2 : 0)) % kTokens;
    const Pass pass{.stream = bench.stream(), .samples = 1, .tokens = {ids}};
    return bench.download(model.forward(pass, {}).row_range({0, positions}));
  };
  for (Index token = 1; token < kPositions; ++token) {
    if (logits(token, token) != logits(-1, token)) return true;
  }
  return false;
}

TEST(Causality, BlamesTheLayerThatIsSeenToLeakAndNoOther) {
  for (const auto& [layers, culprit] : std::vector<std::pair<std::string, std::string>>{
           {"positions residual{layernorm attention(2)} lstm(4) dropout(0.1) gelu", ""},
           {"flatten tanh reshape(6x8)", ""},
           {"reshape(12x4) dense(3) lstm(2) reshape(6x4)", ""},
           {"conv(2,1x3) reshape(6x16)", ""},
           {"conv(2,1) reshape(6x16)", ""},
           {"reshape(6x2x4) maxpool(1x2) reshape(6x4)", ""},
           {"reshape(12x1x4) conv(3,2x1,stride=2x1) reshape(6x3)", ""},
           {"reshape(3x2x8) conv(4,1) reshape(6x4)", ""},
           {"reshape(6x1x8) conv(4,2x1,pad=1x0) avgpool(2x1,stride=1) reshape(6x4)", "conv_1"},
           {"attention(2,causal=false)", "attention_1"},
           {"flatten dense(48) reshape(6x8)", "dense_1"},
           {"flatten layernorm reshape(6x8)", "layernorm_1"},
           {"reshape(3x16) dense(16) reshape(6x8)", "dense_1"},
           {"reshape(3x16) attention(2) reshape(6x8)", "attention_1/qkv"},
           {"reshape(8x6) lstm(6) reshape(6x8)", "lstm_1"},
           {"lstm(12,last=true) reshape(6x2)", "lstm_1"},
           {"dense(12) globalpool reshape(6x2)", "globalpool_1"},
           {"conv(1,3) reshape(6x8)", "conv_1"},
           {"reshape(3x2x8) conv(4,1x2) reshape(6x4)", "conv_1"},
           {"dense(8) residual{avgpool(2x1,stride=1,pad=same) reshape(6x8)}",
            "residual_1/avgpool_1"},
           {"residual{flatten dense(24) reshape(6x4)}", "residual_1/dense_1"}}) {
    EXPECT_EQ(find_leaks(text_model(layers).graph()).values, culprit) << layers;
    EXPECT_EQ(is_seen_to_leak(layers), !culprit.empty()) << layers;
  }
}

TEST(Causality, TellsStatisticsOverPositionsFromThoseOverSamples) {
  EXPECT_EQ(find_leaks(text_model("dense(4) batchnorm").graph()).statistics, "batchnorm_1");
  const Leaks leaks = find_leaks(text_model("flatten batchnorm reshape(6x8)").graph());
  EXPECT_EQ(leaks.statistics + leaks.values, "");
}

// The nodes that still make a pass of their own over memory.
std::vector<std::string> working_nodes(const std::string& layers, const Shape& input) {
  const Model model(layers, input, 2);
  std::vector<std::string> names;
  for (const Node& node : model.nodes()) {
    if (!node.is(LayerKind::kView) && !node.done_by) names.push_back(node.name);
  }
  return names;
}

TEST(Fusion, LeavesOnlyProductsAndNorms) {
  EXPECT_THAT(
      working_nodes("repeat(2){residual{layernorm dense(8) gelu dense(4)}} layernorm", {3, 4}),
      testing::ElementsAre("residual_1/layernorm_1", "residual_1/dense_1", "residual_1/dense_2",
                           "residual_2/layernorm_1", "residual_2/dense_1", "residual_2/dense_2",
                           "layernorm_1"));
  EXPECT_THAT(
      working_nodes("residual{conv(4,3) batchnorm relu conv(2,3) batchnorm} relu", {5, 5, 2}),
      testing::ElementsAre("residual_1/conv_1", "residual_1/batchnorm_1", "residual_1/conv_2",
                           "residual_1/batchnorm_2"));
}

TEST(Fusion, LeavesAValueThatAShortcutReadsToo) {
  EXPECT_THAT(working_nodes("dense(4) residual{relu}", {4}),
              testing::Contains("residual_1/relu_1"));
}

}  // namespace
}  // namespace lockstep::test
