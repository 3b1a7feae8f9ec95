#include <bit>

#include "collectives/schedules/stage.h"

namespace lockstep::schedules {
namespace {

// Members stand at positions 1 .. size, in order from left to right. A position's level is its
// number of trailing zero bits, so odd positions are leaves. The second tree is shifted by one
// member, which makes the first one's inner members its leaves.
class Tree {
 public:
  Tree(const Stage& stage, int tree)
      : size_(stage.size()), shift_(tree), whole_(stage.range()), unit_(stage.unit()) {}

  int height() const { return level(static_cast<int>(std::bit_floor<unsigned>(size_))); }
  static int level(int position) { return std::countr_zero<unsigned>(position); }
  int position(int member) const { return (member + size_ - shift_) % size_ + 1; }
  int member(int position) const { return (position - 1 + shift_) % size_; }

  // Not for the root. Missing positions on the right edge are skipped.
  int parent(int position) const {
    do {
      const int bit = 1 << level(position);
      position = (position & ~bit) | (bit << 1);
    } while (position > size_);
    return position;
  }

  std::vector<int> children(int position) const {
    std::vector<int> found;
    int reach = (1 << level(position)) / 2;
    if (reach > 0) found.push_back(position - reach);
    while (reach > 0 && position + reach > size_) reach /= 2;
    if (reach > 0) found.push_back(position + reach);
    return found;
  }

  Range chunk(int position) const { return piece_of(whole_, position - 1, size_, unit_); }

  Range chunks_of_subtree(int position) const {
    const int reach = (1 << level(position)) - 1;
    return {chunk(position - reach).begin, chunk(std::min(position + reach, size_)).end};
  }

 private:
  int size_;
  int shift_;
  Range whole_;
  Index unit_;
};

// What a member does on the way up and down. A position meets its parent in the round that its own
// level gives, on both ways.
struct Visits {
  std::function<void(int child)> from_child;
  std::function<void()> subtree_done;
  std::function<void(int parent)> to_parent;
  std::function<void(int parent)> from_parent;
  std::function<void(int child)> to_child;
};

void walk(Stage& stage, const Tree& tree, const Visits& visits) {
  const int here = tree.position(stage.me());
  const auto for_children_at = [&](int level, const std::function<void(int)>& visit) {
    for (const int child : tree.children(here)) {
      if (Tree::level(child) == level) visit(child);
    }
  };
  for (int level = 0; level <= tree.height(); ++level) {
    if (level == Tree::level(here)) visits.subtree_done();
    if (level == tree.height()) break;
    if (level == Tree::level(here)) visits.to_parent(tree.parent(here));
    for_children_at(level, visits.from_child);
    stage.next_round();
  }
  for (int level = tree.height() - 1; level >= 0; --level) {
    if (level == Tree::level(here)) visits.from_parent(tree.parent(here));
    for_children_at(level, visits.to_child);
    stage.next_round();
  }
}

}  // namespace

Range tree_half(Range whole, int tree) {
  // A short vector gains nothing from twice the messages.
  constexpr Index kShort = 8 * kBlock;
  if (whole.size() <= kShort) return tree == 0 ? whole : Range{whole.end, whole.end};
  return piece_of(whole, tree, kTrees, kBlock);
}

void allreduce_tree(Stage& stage, int tree_number) {
  const Tree tree(stage, tree_number);
  const Range all = stage.range();
  const int result = stage.result_slot();
  const bool is_root = Tree::level(tree.position(stage.me())) == tree.height();
  std::vector<int> inboxes;
  walk(stage, tree,
       {.from_child =
            [&](int child) {
              inboxes.push_back(stage.new_slot(all, kSumOrigin));
              stage.receive(tree.member(child), inboxes.back(), all);
            },
        .subtree_done =
            [&] {
              stage.sum(all, stage.source(), inboxes);
              if (is_root) stage.encode(kOutputSlot, all, result);
            },
        .to_parent =
            [&](int parent) {
              const int partial = inboxes.empty() ? stage.source() : kOutputSlot;
              stage.send(tree.member(parent), stage.encoded(partial, all, kSumOrigin), all);
            },
        .from_parent = [&](int parent) { stage.receive(tree.member(parent), result, all); },
        .to_child = [&](int child) { stage.send(tree.member(child), result, all); }});
  stage.replace(all, result);
}

Owners tree_owners(const Stage& stage, int tree_number) {
  return
      [tree = Tree(stage, tree_number)](int member) { return tree.chunk(tree.position(member)); };
}

// A subtree's chunks go up, and what lies to their left and right comes down.
void distribute_tree(Stage& stage, int tree_number) {
  const Tree tree(stage, tree_number);
  const Range all = stage.range();
  const int here = tree.position(stage.me());
  const int result = stage.result_slot();
  const auto outside = [&](int position) {
    const Range inside = tree.chunks_of_subtree(position);
    return std::array{Range{all.begin, inside.begin}, Range{inside.end, all.end}};
  };
  walk(stage, tree,
       {.from_child =
            [&](int child) {
              stage.receive(tree.member(child), result, tree.chunks_of_subtree(child));
            },
        .subtree_done = [&] { stage.encode(kOutputSlot, tree.chunk(here), result); },
        .to_parent =
            [&](int parent) {
              stage.send(tree.member(parent), result, tree.chunks_of_subtree(here));
            },
        .from_parent =
            [&](int parent) {
              for (const Range side : outside(here))
                stage.receive(tree.member(parent), result, side);
            },
        .to_child =
            [&](int child) {
              for (const Range side : outside(child)) stage.send(tree.member(child), result, side);
            }});
  stage.replace(all, result);
}

}  // namespace lockstep::schedules
