#include <bit>

#include "collectives/schedules/builder.h"

namespace lockstep::schedules {
namespace {

// Members stand at positions 1 .. size, in order from left to right. A position's level is its
// number of trailing zero bits, so odd positions are leaves. The second tree is shifted by one
// member, which makes the first one's inner members its leaves.
class Tree {
 public:
  Tree(const Builder& builder, int tree)
      : size_(builder.size()), shift_(tree), whole_(builder.range()), unit_(builder.unit()) {}

  int height() const { return level(static_cast<int>(std::bit_floor<unsigned>(size_))); }
  static int level(int position) { return std::countr_zero<unsigned>(position); }
  int position(int member) const { return (member + size_ - shift_) % size_ + 1; }
  int member(int position) const { return (position - 1 + shift_) % size_; }

  // The root has no parent. Missing positions on the right edge are skipped.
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

// A member's callbacks on the way up and down. In both directions, its level decides the round in
// which it talks to its parent.
struct Visits {
  std::function<void(int child)> from_child;
  std::function<void()> subtree_done;
  std::function<void(int parent)> to_parent;
  std::function<void(int parent)> from_parent;
  std::function<void(int child)> to_child;
};

void walk(Builder& builder, const Tree& tree, const Visits& visits) {
  const int here = tree.position(builder.me());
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
    builder.next_round();
  }
  for (int level = tree.height() - 1; level >= 0; --level) {
    if (level == Tree::level(here)) visits.from_parent(tree.parent(here));
    for_children_at(level, visits.to_child);
    builder.next_round();
  }
}

}  // namespace

Range tree_half(Range whole, int tree) {
  // A short vector gains nothing from twice the messages.
  constexpr Index kShort = 8 * kBlock;
  if (whole.size() <= kShort) return tree == 0 ? whole : Range{whole.end, whole.end};
  return piece_of(whole, tree, kTrees, kBlock);
}

void allreduce_tree(Builder& builder, int tree_number) {
  const Tree tree(builder, tree_number);
  const Range all = builder.range();
  const int result = builder.result_slot();
  const bool is_root = Tree::level(tree.position(builder.me())) == tree.height();
  std::vector<int> inboxes;
  walk(builder, tree,
       {.from_child =
            [&](int child) {
              inboxes.push_back(builder.new_slot(all, kSumOrigin));
              builder.receive(tree.member(child), inboxes.back(), all);
            },
        .subtree_done =
            [&] {
              builder.sum(all, builder.source(), inboxes);
              if (is_root) builder.encode(kOutputSlot, all, result);
            },
        .to_parent =
            [&](int parent) {
              const int partial = inboxes.empty() ? builder.source() : kOutputSlot;
              builder.send(tree.member(parent), builder.encoded(partial, all, kSumOrigin), all);
            },
        .from_parent = [&](int parent) { builder.receive(tree.member(parent), result, all); },
        .to_child = [&](int child) { builder.send(tree.member(child), result, all); }});
  builder.replace(all, result);
}

Owners tree_owners(const Builder& builder, int tree_number) {
  return
      [tree = Tree(builder, tree_number)](int member) { return tree.chunk(tree.position(member)); };
}

// All-gather: a subtree's chunks go up, and the chunks to their left and right come down.
void distribute_tree(Builder& builder, int tree_number) {
  const Tree tree(builder, tree_number);
  const Range all = builder.range();
  const int here = tree.position(builder.me());
  const int result = builder.result_slot();
  const auto outside = [&](int position) {
    const Range inside = tree.chunks_of_subtree(position);
    return std::array{Range{all.begin, inside.begin}, Range{inside.end, all.end}};
  };
  walk(builder, tree,
       {.from_child =
            [&](int child) {
              builder.receive(tree.member(child), result, tree.chunks_of_subtree(child));
            },
        .subtree_done = [&] { builder.encode(kOutputSlot, tree.chunk(here), result); },
        .to_parent =
            [&](int parent) {
              builder.send(tree.member(parent), result, tree.chunks_of_subtree(here));
            },
        .from_parent =
            [&](int parent) {
              for (const Range side : outside(here))
                builder.receive(tree.member(parent), result, side);
            },
        .to_child =
            [&](int child) {
              for (const Range side : outside(child))
                builder.send(tree.member(child), result, side);
            }});
  builder.replace(all, result);
}

}  // namespace lockstep::schedules
