#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "src/data/task.h"
#include "src/monitor/class_scores.h"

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
  std::optional<ClassScores> by_class;

  static Scores of(const Task& task, const LossTotals& totals, Index samples);
  const char* score_name() const;
  std::string describe() const;
  nlohmann::ordered_json to_json() const;
  nlohmann::ordered_json to_detailed_json() const;  // With each class's scores.
};

}  // namespace lockstep
