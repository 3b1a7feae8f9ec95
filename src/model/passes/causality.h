#pragma once

#include "src/model/graph.h"

namespace lockstep {

// Where a model that predicts a token at each position learns of later tokens. A name is empty if
// there is no such node.
struct Leaks {
  std::string values;  // The node from which on an output depends on later tokens of its sample.
  std::string statistics;  // The first that normalises by them, which it does only in training.
};

// The input is (T), and the output (T, N).
Leaks find_leaks(const Graph& graph);

}  // namespace lockstep
