#pragma once

#include <utility>

#include "ops/op.h"
#include "src/model/parameters.h"
#include "src/model/word_trees.h"

namespace lockstep {

// Lists the softmax tree's nodes on each row's path to its label, and sorts these visits by node.
struct TreeVisits {
  std::vector<ops::NodeGroup> groups;
  // The lists below, one after the other, so that one copy takes them to the device.
  std::vector<Index> lists;
  Range row_of;
  Range child_of;
  Range group_of;
  Range of_path;  // [rows, trees, levels]
  Range starts;   // Where each row's visits start in `members`.
  Range members;

  void plan(const WordTrees& trees, ConstIndices labels, const Parameter* gradient_of) {
    const Index each = trees.trees() * trees.levels();
    const Index rows = std::ssize(labels);
    turns_.clear();
    for (Index row = 0; row < rows; ++row) {
      Index path = row * each;
      for (Index tree = 0; labels[row] != ops::kNoLabel && tree < trees.trees(); ++tree) {
        trees.climb(tree, labels[row],
                    [&](WordTrees::Turn turn) { turns_.emplace_back(turn, path++); });
      }
    }
    std::ranges::sort(turns_, {},
                      [](const auto& turn) { return std::pair(turn.first.node, turn.second); });
    const Index count = std::ssize(turns_);
    Index end = 0;
    const auto next = [&](Index size) { return Range{std::exchange(end, end + size), end}; };
    row_of = next(count);
    child_of = next(count);
    group_of = next(count);
    of_path = next(rows * each);
    starts = next(rows + 1);
    members = next(count);
    lists.assign(end, -1);
    groups.clear();
    for (Index visit = 0; visit < count; ++visit) {
      const auto& [turn, path] = turns_[visit];
      if (groups.empty() || groups.back().node != turn.node) {
        groups.push_back({turn.node,
                          gradient_of != nullptr ? gradient_of->slot_of(turn.node) : 0,
                          turn.children,
                          {visit, visit}});
      }
      ++groups.back().visits.end;
      lists[row_of.begin + visit] = path / each;
      lists[child_of.begin + visit] = turn.child;
      lists[group_of.begin + visit] = std::ssize(groups) - 1;
      lists[of_path.begin + path] = visit;
    }
    Index member = 0;
    for (Index path = 0; path < rows * each; ++path) {
      if (path % each == 0) lists[starts.begin + path / each] = member;
      if (lists[of_path.begin + path] >= 0)
        lists[members.begin + member++] = lists[of_path.begin + path];
    }
    lists[starts.end - 1] = member;
  }

 private:
  std::vector<std::pair<WordTrees::Turn, Index>> turns_;
};

}  // namespace lockstep
