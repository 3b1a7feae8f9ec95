#pragma once

#include <functional>
#include <future>
#include <map>
#include <vector>

#include "io/file.h"

namespace lockstep::io {

// Caches unpacked blocks of consecutive samples, for a compressed or chunked file.
class BlockCache {
 public:
  using Read = std::function<void(Range samples, Bytes out)>;  // Called from any thread.

  BlockCache(Index samples, Index sample_bytes, Index samples_in_block, Read read);

  Index samples_in_block() const { return block_; }

  // Keeps the blocks of these samples and no others, and reads the missing ones in the background.
  void expect(const std::vector<Range>& samples);

  // Returns the bytes from this sample to the end of its block, valid until the next call.
  ConstBytes from(Index sample);

  // Reads a block from the file, past the cache. Any thread may call it.
  Mapping read_block(Index number) const;

 private:
  using Block = std::shared_future<Mapping>;

  Block lazy_block(Index number) const;

  Index samples_;
  Index sample_bytes_;
  Index block_;
  Read read_;
  std::map<Index, Block> expected_;
  std::pair<Index, Block> other_{-1, {}};
  std::future<void> reading_;
};

}  // namespace lockstep::io
