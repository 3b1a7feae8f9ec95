#pragma once

#include <array>

#include "ops/base/text.h"
#include "src/model/parameters.h"

namespace lockstep {

enum class LossKind { kSoftmax, kSquared, kAbsolute, kLogistic, kTree, kForest };

inline constexpr std::array<Named<LossKind>, 6> kLosses{{{"softmax", LossKind::kSoftmax},
                                                         {"softmax-tree", LossKind::kTree},
                                                         {"softmax-forest", LossKind::kForest},
                                                         {"mse", LossKind::kSquared},
                                                         {"mae", LossKind::kAbsolute},
                                                         {"logistic", LossKind::kLogistic}}};

constexpr bool is_regression(LossKind kind) {
  return kind == LossKind::kSquared || kind == LossKind::kAbsolute;
}

// The last layer of such a model computes the losses itself.
constexpr bool is_tree(LossKind kind) {
  return kind == LossKind::kTree || kind == LossKind::kForest;
}
constexpr bool takes_classes(LossKind kind) { return kind == LossKind::kSoftmax || is_tree(kind); }

// What is reported beside the loss.
enum class Metric { kAccuracy, kRmse, kPerplexity };

// Samples on the device. Softmax takes `labels`, and the other losses `targets`.
struct Batch {
  Index samples = 0;
  ConstTensor inputs;
  std::span<const Index> labels;
  ConstTensor targets;
  Tokens tokens;
  std::span<const Range> segments;  // As in Pass.
};

// Sums over samples. A score is the share that is right, or for regression the mean squared error.
struct LossTotals {
  double loss = 0;
  double score = 0;
  double second_score = 0;  // The share among the top five, or the mean absolute error.

  void operator+=(const LossTotals& other) {
    loss += other.loss;
    score += other.score;
    second_score += other.second_score;
  }
};

struct LossSettings {
  LossKind kind = LossKind::kSoftmax;
  bool counts_top_five = false;
  std::vector<float> units;          // What each target was divided by. May be empty.
  float smoothing = 0;               // Label smoothing. It applies only in training.
  std::vector<float> class_weights;  // Only for training too. May be empty.
};

}  // namespace lockstep
