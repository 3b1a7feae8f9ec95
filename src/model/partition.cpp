#include "src/model/partition.h"

#include <algorithm>

#include "ops/base/error.h"

namespace lockstep {
namespace {

Range overlap_of(Range one, Range other) {
  const Index begin = std::max(one.begin, other.begin);
  return {begin, std::max(begin, std::min(one.end, other.end))};
}

}  // namespace

void PackedRanges::add(Range range) {
  constexpr Index kCacheLine = 16;
  if (range.empty()) return;
  if (ranges_.empty() || ranges_.back().end != range.begin) {
    ranges_.push_back({range.begin, range.begin});
    offsets_.push_back(size_ = round_up(size_, kCacheLine));
  }
  ranges_.back().end = range.end;
  size_ += range.size();
}

Range PackedRanges::place_of(Range range) const {
  if (range.empty()) return {};
  const auto holder = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end);
  if (holder == ranges_.end() || overlap_of(*holder, range) != range)
    fail("this rank does not hold the values from {} to {}.", range.begin, range.end);
  const Index shift = offsets_[holder - ranges_.begin()] - holder->begin;
  return {range.begin + shift, range.end + shift};
}

std::vector<Range> PackedRanges::within(Range range) const {
  std::vector<Range> found;
  for (auto own = std::ranges::upper_bound(ranges_, range.begin, {}, &Range::end);
       own != ranges_.end() && !overlap_of(*own, range).empty(); ++own)
    found.push_back(overlap_of(*own, range));
  return found;
}

PackedRanges PackedRanges::without(const std::vector<Range>& others) const {
  PackedRanges rest;
  Index begin = 0;
  const auto add_until = [&](Index end) {
    for (const Range range : within({begin, end})) rest.add(range);
  };
  for (const Range other : others) {
    add_until(other.begin);
    begin = other.end;
  }
  if (!ranges_.empty()) add_until(ranges_.back().end);
  return rest;
}

std::vector<Partition::Span> Partition::owners_in(Range range) const {
  std::vector<Span> found;
  const auto add = [&](Range part, int owner) {
    if (const Range common = overlap_of(part, range); !common.empty())
      found.push_back({common, owner});
  };
  auto span = std::ranges::upper_bound(spans, range.begin, {},
                                       [](const Span& one) { return one.range.end; });
  for (; span != spans.end() && span->range.begin < range.end; ++span) {
    if (span->owner != kEvenly) add(span->range, span->owner);
    for (int owner = 0; span->owner == kEvenly && owner < members(); ++owner)
      add(piece_of(span->range, owner, members(), unit), owner);
  }
  add({spans.empty() ? 0 : spans.back().range.end, range.end}, kEveryone);
  return found;
}

bool Partition::is_everyones(Range range) const {
  return std::ranges::all_of(owners_in(range),
                             [](const Span& span) { return span.owner == kEveryone; });
}

PackedRanges Partition::held(Index flat_size) const {
  PackedRanges own;
  for (const auto& [range, owner] : owners_in({0, flat_size})) {
    if (owner == member || owner == kEveryone) own.add(range);
  }
  return own;
}

}  // namespace lockstep
