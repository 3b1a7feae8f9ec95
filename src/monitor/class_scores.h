#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep {

// How a classifier did on each class. A ratio with nothing to divide by is 0, as in scikit-learn.
struct ClassScores {
  static constexpr Index kLargestMatrix = 50;

  struct OfClass {
    Index samples = 0;
    Index predicted = 0;
    Index right = 0;

    double precision() const;
    double recall() const;
    double f1() const;
  };

  std::vector<std::string> names;
  std::vector<OfClass> classes;
  std::vector<Index> confusion;  // (true class, predicted class). Empty above kLargestMatrix.
  std::optional<double> auc;     // For two classes, if both occur.

  double macro_f1() const;  // Over the classes that occur or are predicted.
  std::string tables() const;
  void add_details_to(nlohmann::ordered_json& json) const;
};

}  // namespace lockstep
