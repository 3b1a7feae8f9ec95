#pragma once

#include <algorithm>
#include <vector>

namespace lockstep {

// What joins the ranks of a node.
enum class Interconnect { kHostMemory, kNvLink, kPcie };

// Where the ranks of a group are. Nodes are numbered from 0 in the order of their first ranks.
struct Topology {
  std::vector<int> node_of;
  Interconnect inside = Interconnect::kHostMemory;

  static Topology one_node(int ranks) { return {std::vector<int>(ranks, 0)}; }

  int ranks() const { return static_cast<int>(node_of.size()); }
  int nodes() const { return 1 + *std::max_element(node_of.begin(), node_of.end()); }

  int local_rank(int rank) const {
    return static_cast<int>(std::count(node_of.begin(), node_of.begin() + rank, node_of[rank]));
  }
};

}  // namespace lockstep
