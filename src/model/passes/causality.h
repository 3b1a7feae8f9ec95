#pragma once

#include "src/model/graph.h"

namespace lockstep {

// Names the nodes that let a language model see later tokens. A name is empty if there is none.
struct Leaks {
  std::string values;      // The node where an output starts to depend on later tokens.
  std::string statistics;  // The first batch norm whose training statistics include later tokens.
};

// The input is (T), and the output (T, N).
Leaks find_leaks(const Graph& graph);

}  // namespace lockstep
