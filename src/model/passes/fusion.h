#pragma once

#include "src/model/graph.h"

namespace lockstep {

// Moves work into neighbouring layers, so that values go through memory less often. A node that has
// nothing left to do stays in the graph as a view, under its name.
void fuse(Graph& graph);

}  // namespace lockstep
