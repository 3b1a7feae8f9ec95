#include "src/data/subset.h"

#include <algorithm>

namespace lockstep {
namespace {

Index last_at_or_below(const std::vector<Index>& starts, Index position) {
  return std::ranges::upper_bound(starts, position) - starts.begin() - 1;
}

}  // namespace

Subset::Subset(Index samples, Index block, Index blocks_in_window)
    : samples_(samples),
      block_(block > 0 ? block : samples),
      window_(blocks_in_window),
      parts_(ceil_div(samples, block_)) {
  for (Index number = 0; number < blocks(); ++number)
    parts_[number] = {0, file_range(number).size()};
  count_starts();
}

Range Subset::file_range(Index block) const {
  return {block * block_, std::min(samples_, (block + 1) * block_)};
}

void Subset::count_starts() {
  starts_ = {0};
  for (const Range part : parts_) starts_.push_back(starts_.back() + part.size());
  latest_ = {};
}

Index Subset::in_file(Index sample) const {
  if (!split_key_) return sample;
  const Index block = last_at_or_below(starts_, sample);
  const Permutation inside(blocks() == 1 ? *split_key_ : split_key_->with(block),
                           file_range(block).size());
  return file_range(block).begin + inside[parts_[block].begin + sample - starts_[block]];
}

std::pair<Subset, Subset> Subset::split(Key key, Index count) const {
  std::pair halves(*this, *this);
  const auto share = [&](Index block) {
    return static_cast<Index>(__int128_t{starts_[block]} * count / size());
  };
  for (Index block = 0; block < blocks(); ++block)
    halves.first.parts_[block].end = halves.second.parts_[block].begin =
        parts_[block].begin + share(block + 1) - share(block);
  for (Subset* half : {&halves.first, &halves.second}) {
    half->split_key_ = split_key_.value_or(key);
    half->count_starts();
  }
  return halves;
}

const Subset::Order& Subset::order(std::optional<Key> key) const {
  if (latest_.key == key && !latest_.blocks.empty()) return latest_;
  latest_ = {key, {}, {0}};
  for (Index i = 0; i < blocks(); ++i) {
    const Index block = latest_.blocks.emplace_back(key ? Permutation(*key, blocks())[i] : i);
    latest_.starts.push_back(latest_.starts.back() + parts_[block].size());
  }
  return latest_;
}

Index Subset::window_at(std::optional<Key> key, Index position) const {
  return last_at_or_below(order(key).starts, position) / window_;
}

Index Subset::shuffled(Key key, Index position) const {
  if (blocks() == 1) return Permutation(key, size())[position];
  const Order& all = order(key);
  const Index window = window_at(key, position);
  const Range positions{all.starts[window * window_],
                        all.starts[std::min(blocks(), (window + 1) * window_)]};
  const Index moved =
      positions.begin + Permutation(key.with(window), positions.size())[position - positions.begin];
  const Index turn = last_at_or_below(all.starts, moved);
  return starts_[all.blocks[turn]] + moved - all.starts[turn];
}

std::vector<Range> Subset::file_ranges(std::optional<Key> key, Range windows) const {
  std::vector<Range> ranges;
  for (Index turn = windows.begin * window_; turn < std::min(blocks(), windows.end * window_);
       ++turn) {
    if (const Index block = order(key).blocks[turn]; !parts_[block].empty())
      ranges.push_back(file_range(block));
  }
  return ranges;
}

}  // namespace lockstep
