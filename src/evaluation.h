#pragma once

#include <nlohmann/json_fwd.hpp>

#include "src/replica.h"

namespace lockstep {

// Means over samples. Each token of a text counts as one.
struct Scores {
  Metric metric = Metric::kAccuracy;
  Index samples = 0;
  double loss = 0;
  double score = 0;

  static Scores of(Metric metric, const LossTotals& totals, Index samples);
  const char* score_name() const;
  std::string describe() const;
  nlohmann::ordered_json to_json() const;
};

// Every rank calls it. Blocks of a fixed size are dealt out and added up in order, so each sample
// counts once and the number of ranks changes no bit.
Scores evaluate(const World& world, Replica& replica, const Dataset& data, Index block);

}  // namespace lockstep
