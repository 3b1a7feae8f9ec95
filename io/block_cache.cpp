#include "io/block_cache.h"

namespace lockstep::io {

BlockCache::BlockCache(Index samples, Index sample_bytes, Index samples_in_block, Read read)
    : samples_(samples),
      sample_bytes_(sample_bytes),
      block_(samples_in_block),
      read_(std::move(read)) {}

Mapping BlockCache::read_block(Index number) const {
  const Range samples{number * block_, std::min(samples_, (number + 1) * block_)};
  Mapping memory = Mapping::anonymous(samples.size() * sample_bytes_);
  read_(samples, memory.bytes());
  return memory;
}

// The first thread that waits for the block reads it.
BlockCache::Block BlockCache::lazy_block(Index number) const {
  return std::async(std::launch::deferred, [this, number] { return read_block(number); });
}

void BlockCache::expect(const std::vector<Range>& samples) {
  reading_ = {};
  other_ = {-1, {}};
  std::map<Index, Block> kept;
  std::vector<Block> missing;
  for (const Range range : samples) {
    for (Index number = range.begin / block_; number * block_ < range.end; ++number) {
      if (kept.contains(number)) continue;
      const auto found = expected_.find(number);
      kept[number] =
          found != expected_.end() ? found->second : missing.emplace_back(lazy_block(number));
    }
  }
  expected_ = std::move(kept);
  reading_ = std::async(std::launch::async, [blocks = std::move(missing)] {
    for (const Block& block : blocks) block.wait();
  });
}

ConstBytes BlockCache::from(Index sample) {
  const Index number = sample / block_;
  const auto found = expected_.find(number);
  if (found == expected_.end() && other_.first != number) other_ = {number, lazy_block(number)};
  const Block& block = found != expected_.end() ? found->second : other_.second;
  return block.get().bytes().subspan((sample - number * block_) * sample_bytes_);
}

}  // namespace lockstep::io
