#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "ops/base/types.h"

namespace lockstep {

// Words sorted by frequency are put in bins, those bins in bins, and so on up to one root. The last
// node of a level may have fewer children. Each further tree shifts the edges of the bins.
class WordTrees {
 public:
  struct Turn {
    Index node;
    Index child;
    Index children;
  };

  WordTrees(ConstIndices counts, Index branching, Index trees)
      : branching_(branching), trees_(trees), position_of_(counts.size()) {
    std::vector<Index> by_count(counts.size());
    std::iota(by_count.begin(), by_count.end(), 0);
    std::ranges::stable_sort(by_count, [&](Index a, Index b) { return counts[a] > counts[b]; });
    for (Index position = 0; position < words(); ++position)
      position_of_[by_count[position]] = position;
    for (Index items = words(); items > 1 || items_.empty(); items = ceil_div(items, branching)) {
      items_.push_back(items);
      nodes_in_tree_ += ceil_div(items, branching);
    }
  }

  Index words() const { return std::ssize(position_of_); }
  Index branching() const { return branching_; }
  Index trees() const { return trees_; }
  Index levels() const { return std::ssize(items_); }
  Index nodes() const { return trees_ * nodes_in_tree_; }

  // Calls take(turn) from the word's bin up to the root.
  template <class Take>
  void climb(Index tree, Index word, const Take& take) const {
    Index item = (position_of_[word] + ceil_div(tree * branching_, trees_)) % words();
    Index first_node = tree * nodes_in_tree_;
    for (const Index items : items_) {
      const Index bin = item / branching_;
      take(Turn{first_node + bin, item % branching_,
                std::min(branching_, items - bin * branching_)});
      first_node += ceil_div(items, branching_);
      item = bin;
    }
  }

 private:
  Index branching_;
  Index trees_;
  std::vector<Index> position_of_;
  std::vector<Index> items_;  // How many words or nodes each level puts in bins.
  Index nodes_in_tree_ = 0;
};

}  // namespace lockstep
