#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "src/data/task.h"

namespace lockstep {

// Means over samples. Each token of a text counts as one.
struct Scores {
  Metric metric = Metric::kAccuracy;
  Index samples = 0;
  double loss = 0;
  double score = 0;

  std::optional<double> second_score;  // The top-5 accuracy, or the mean absolute error.

  struct OfTarget {
    std::string name;
    double rmse;
    double mae;
  };
  std::vector<OfTarget> targets;  // Where a table has several.

  static Scores of(const Task& task, const LossTotals& totals, Index samples);
  const char* score_name() const;
  std::string describe() const;
  nlohmann::ordered_json to_json() const;
};

}  // namespace lockstep
