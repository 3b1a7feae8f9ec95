#pragma once

#include <nlohmann/json_fwd.hpp>

#include "src/replica.h"

namespace lockstep {

// Means over samples.
struct Scores {
  LossKind kind = LossKind::kSoftmax;
  Index samples = 0;
  double loss = 0;
  double score = 0;  // Accuracy, or for regression the root of the mean squared error.

  static Scores of(LossKind kind, const LossTotals& totals, Index samples);
  const char* score_name() const { return is_regression(kind) ? "rmse" : "accuracy"; }
  std::string describe() const;
  nlohmann::ordered_json to_json() const;
};

// Every rank calls it. Blocks of a fixed size are dealt out and added up in order, so each sample
// counts once and the number of ranks changes no bit.
Scores evaluate(const World& world, Replica& replica, const Dataset& data, Index block);

}  // namespace lockstep
