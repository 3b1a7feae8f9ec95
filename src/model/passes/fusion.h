#pragma once

#include "src/model/graph.h"

namespace lockstep {

// Moves work into neighbouring layers, so that values go through memory less often. A node that has
// nothing left to do stays in the graph as a view, under its name.
void fuse(Graph& graph);

// For a graph that ends in a loss over each row of its output. If a plain dense layer gives that,
// the two go through the rows in chunks, and the whole output never exists.
void fuse_output_with_loss(Graph& graph);

}  // namespace lockstep
