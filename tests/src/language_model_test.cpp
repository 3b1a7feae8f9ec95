#include "src/model/layers/layers.h"
#include "src/model/model.h"
#include "src/optim/optimizer.h"
#include "src/sync/touched_rows.h"
#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr Index kWords = 53;  // In bins of 4 that makes three levels, each with a short last node.
constexpr Index kContext = 3;
constexpr std::array kHeads{"softmax_tree(4)", "softmax_forest(4, trees=3)",
                            "softmax_forest(7, trees=2, gate=5x4)"};

std::vector<Index> random_words(Index count, int seed) {
  std::vector<Index> words(count);
  for (Index i = 0; i < count; ++i) words[i] = static_cast<Index>(Key(seed).bits(i) % kWords);
  return words;
}

// A model on one batch.
class Network {
 public:
  Network(Bench& bench, const std::string& layers, std::vector<Index> ids,
          std::vector<Index> labels, Precision precision = Precision::kFp32)
      : bench_(bench),
        ids_(std::move(ids)),
        labels_(std::move(labels)),
        model_("embedding(6) " + layers, {kContext}, kWords, random_words(kWords, 1)) {
    const Index samples = std::ssize(ids_) / kContext;
    model_.set_precision(precision);
    model_.allocate(bench.device(), bench.stream(), {samples, samples});
    TouchedRows(ProcessGroup(), parameters().tables()).unite(0, [&] {
      for (const Parameter* table : parameters().tables()) table->want_rows({ids_, labels_});
    });
  }

  const Parameters& parameters() const { return model_.parameters(); }

  Vector losses(const Vector& weights) {
    bench_.write(weights, parameters().values());
    model_.parameters().refresh_working_copy(bench_.stream());
    return bench_.download(model_.forward(pass(), {}));
  }

  // Of the sum of the losses, in the layout of the weights.
  Vector gradient() {
    bench_.stream().zero(parameters().gradient());
    model_.backward(pass());
    const Vector compact = bench_.download(parameters().gradient());
    Vector whole(compact.begin(), compact.begin() + parameters().fp32().end);
    whole.resize(parameters().flat_size());
    for (const Parameter* table : parameters().tables()) {
      for (const Index row : table->rows) {
        std::copy_n(&compact[table->gradient_begin + table->slot_of(row) * table->width()],
                    table->width(), &whole[table->range.begin + row * table->width()]);
      }
    }
    return whole;
  }

  Exact log_probabilities_after_first_sample() {
    model_.forward(
        {.stream = bench_.stream(), .samples = 1, .tokens = {ConstIndices(ids_).first(kContext)}},
        {});
    return tree_log_probabilities(*model_.nodes().back().layer, bench_.device(), bench_.stream(),
                                  0);
  }

 private:
  Pass pass() const {
    return {.stream = bench_.stream(),
            .samples = std::ssize(ids_) / kContext,
            .training = true,
            .tokens = {ids_, labels_}};
  }

  Bench& bench_;
  std::vector<Index> ids_;
  std::vector<Index> labels_;
  Model model_;
};

using LanguageModels = OnBackend;

TEST_P(LanguageModels, ProbabilitiesSumToOne) {
  std::vector<Index> every_word(kWords);
  std::iota(every_word.begin(), every_word.end(), 0);
  for (const std::string head : kHeads) {
    Network network(*this, "flatten dense(9) tanh " + head,
                    std::vector<Index>(kWords * kContext, 7), every_word);
    Vector logs = network.losses(normal_values(network.parameters().flat_size(), 2));
    double total = 0;
    for (float& value : logs) total += std::exp(value = -value);
    EXPECT_NEAR(total, 1, 1e-5) << head;
    EXPECT_TRUE(close(network.log_probabilities_after_first_sample(), logs, 1e-5)) << head;
  }
}

TEST_P(LanguageModels, GradientsMatchFiniteDifferences) {
  for (const std::string head : kHeads) {
    for (const bool each_place : {false, true}) {
      std::vector<Index> labels = random_words(each_place ? 5 * kContext : 5, 3);
      labels.back() = ops::kNoLabel;
      Network network(*this, (each_place ? "lstm(5) " : "flatten dense(9) tanh ") + head,
                      random_words(5 * kContext, 4), labels);
      const Vector start = normal_values(network.parameters().flat_size(), 5, 0.5F);
      EXPECT_EQ(network.losses(start).back(), 0);
      const Vector gradient = network.gradient();
      const Vector direction = normal_values(std::ssize(start), 6);
      for (const Parameter* parameter : network.parameters().all()) {
        double slope = 0;
        for (Index i = parameter->range.begin; i < parameter->range.end; ++i)
          slope += gradient[i] * direction[i];
        const auto loss_after = [&](float step) {
          Vector moved = start;
          for (Index i = parameter->range.begin; i < parameter->range.end; ++i)
            moved[i] += step * direction[i];
          const Vector losses = network.losses(moved);
          return std::accumulate(losses.begin(), losses.end(), 0.0);
        };
        EXPECT_NEAR((loss_after(2e-3F) - loss_after(-2e-3F)) / 4e-3, slope,
                    0.003 + 0.003 * std::abs(slope))
            << head << " " << parameter->name;
      }
    }
  }
}

// PyTorch has no such layers, and other masks, so these are held to the fp32 gradients checked
// above.
TEST_P(LanguageModels, TreesAndDropoutHaveTheSameGradientsInBf16) {
  for (const std::string head : kHeads) {
    const auto gradient = [&](Precision precision) {
      Network network(*this, "dropout(0.3) flatten dense(9) tanh " + head,
                      random_words(40 * kContext, 4), random_words(40, 3), precision);
      network.losses(normal_values(network.parameters().flat_size(), 5, 0.5F));
      return network.gradient();
    };
    const double noise = noise_in(gradient(Precision::kBf16), gradient(Precision::kFp32));
    EXPECT_TRUE(noise > 1e-8 && noise < 3e-4) << head << " " << noise;
  }
}

TEST_P(LanguageModels, AgreeWithThePlainestKernelsAtEveryBatchSize) {
  for (const Index batch : {1, 16, 32, 33, 256, 4096}) {
    for (const bool extreme : {false, true}) {
      for (const std::string head : {kHeads[0], kHeads[1]}) {
        const auto results = [&](Bench& bench) {
          Network network(bench, "flatten dense(9) tanh " + head, random_words(batch * kContext, 7),
                          extreme ? std::vector<Index>(batch, 11) : random_words(batch, 8));
          Vector weights = normal_values(network.parameters().flat_size(), 9, 0.5F);
          const Range nodes = network.parameters().tables().back()->range;
          for (Index i = nodes.begin; extreme && i < nodes.end; ++i) weights[i] *= 1e4F;
          Vector losses = network.losses(weights);
          return std::pair(losses, network.gradient());
        };
        const auto [losses, gradient] = results(*this);
        Bench cpu({}, 1);
        const PlainCpuKernels plain;
        const auto [plain_losses, plain_gradient] = results(cpu);
        SCOPED_TRACE(fmt::format("{} at {}, extreme: {}", head, batch, extreme));
        EXPECT_TRUE(!extreme || batch == 1 || std::ranges::max(losses) > 5e3);
        EXPECT_LT(noise_in(losses, plain_losses), 1e-10);
        EXPECT_LT(noise_in(gradient, plain_gradient), extreme ? 1e-4 : 1e-10);
      }
    }
  }
}

TEST_P(LanguageModels, SparseUpdatesEqualDenseOnesOnTouchedRowsAndLeaveTheRest) {
  constexpr Index kWidth = 21;
  const std::vector<Index> ids{0, 3, 4, 52};
  for (const auto& [name, rule] : kOptimizers) {
    const Vector rows = normal_values(4 * kWidth, 10);
    Vector spread(kWords * kWidth);
    for (Index i = 0; i < std::ssize(rows); ++i)
      spread[ids[i / kWidth] * kWidth + i % kWidth] = rows[i];
    const Vector start = normal_values(kWords * kWidth, 11);
    const auto after = [&, chosen = rule](const Vector& gradient, ConstIndices touched) {
      const ops::Update op{.rule = chosen,
                           .weights = upload(start),
                           .gradient = upload(gradient),
                           .first = upload(Vector(start.size(), 0.5F)),
                           .second = upload(Vector(start.size(), 0.5F)),
                           .rate = 0.1F,
                           .beta1 = 0.9F,
                           .beta2 = 0.99F,
                           .epsilon = 1e-7F,
                           .decay = 0.1F,
                           .gradient_scale = 0.5F,
                           .clip_value = 0.4F,
                           .ids = touched};
      run(op);
      return std::pair(download(op.weights), download(op.first));
    };
    auto expected = after(spread, {});
    for (Index i = 0; i < std::ssize(start); ++i) {
      if (std::ranges::count(ids, i / kWidth) > 0) continue;
      expected.first[i] = start[i];
      expected.second[i] = 0.5F;
    }
    EXPECT_TRUE(after(rows, upload(ids)) == expected) << name;
  }
}

LOCKSTEP_TEST_ON(every_device(), LanguageModels);

TEST(TouchedRows, TravelAsTheShorterOfAListAndABitmap) {
  for (const Index count : {0, 1, 31, 32, 1000}) {
    std::vector<Index> ids(count);
    std::iota(ids.begin(), ids.end(), 1000 - count);
    std::string message;
    pack_ids(ids, 1000, message);
    EXPECT_EQ(std::ssize(message), 4 + std::min<Index>(4 * count, 125));
    std::string_view rest = message;
    std::vector<Index> found;
    unpack_ids(rest, 1000, found);
    EXPECT_TRUE(found == ids && rest.empty()) << count;
  }
}

}  // namespace
}  // namespace lockstep::test
